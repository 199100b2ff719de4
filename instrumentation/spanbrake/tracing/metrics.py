"""OpenTelemetry metrics. The guard records them itself, so trace sampling takes none away."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from spanbrake.tracing.usage import Usage
from spanbrake_exporter import attributes as attr

_MOST_NAMES = 200  # for each label; later names become _OTHER
_MOST_LABEL_SETS_CACHED = 2048
_TOKEN_TYPE = "gen_ai.token.type"
_CALL_SECONDS = [0.01 * 2**power for power in range(14)]
_RUN_SECONDS = [0.1 * 2**power for power in range(13)]
_TOKENS = [float(4**power) for power in range(14)]

type Label = tuple[str, str | None]


class Metrics:
    """``docs/metrics.md`` describes each instrument."""

    def __init__(
        self, provider: MeterProvider | None, count_drops: Callable[[], Mapping[str, int]]
    ) -> None:
        self.environment = ""
        self._names: dict[str, set[str]] = {}
        self._label_set = functools.lru_cache(_MOST_LABEL_SETS_CACHED)(self._bounded)
        # Until a provider exists every record is thrown away, so do not build it.
        chosen = provider or metrics.get_meter_provider()
        is_absent = provider is None and "Proxy" in type(chosen).__name__
        self._stand_in = chosen if is_absent else None
        self.on = not is_absent and not isinstance(chosen, metrics.NoOpMeterProvider)
        meter = metrics.get_meter("spanbrake", meter_provider=provider)

        def histogram(name: str, unit: str, about: str, buckets: list[float]) -> metrics.Histogram:
            return meter.create_histogram(
                name, unit, about, explicit_bucket_boundaries_advisory=buckets
            )

        def drops(_: CallbackOptions) -> Iterable[Observation]:
            return [
                Observation(count, self._labels(None, ("reason", why)))
                for why, count in count_drops().items()
            ]

        self._tokens = histogram("gen_ai.client.token.usage", "{token}", "Tokens a call", _TOKENS)
        self._model_seconds = histogram(
            "gen_ai.client.operation.duration", "s", "Time of a model call", _CALL_SECONDS
        )
        self._first_chunk = histogram(
            "gen_ai.client.operation.time_to_first_chunk", "s", "Wait for a stream", _CALL_SECONDS
        )
        self._tool_seconds = histogram(
            "gen_ai.execute_tool.duration", "s", "Time of a tool call", _CALL_SECONDS
        )
        self._run_seconds = histogram(
            "gen_ai.invoke_agent.duration", "s", "Time of an agent run", _RUN_SECONDS
        )
        self._cost = meter.create_counter("spanbrake.cost", "{USD}", "Cost of model calls")
        self._runs = meter.create_counter("spanbrake.runs", "{run}", "Runs, by outcome")
        self._loops = meter.create_counter("spanbrake.loops", "{verdict}", "Warnings and stops")
        self._failures = meter.create_counter("spanbrake.failures", "{failure}", "Failures")
        self._recoveries = meter.create_counter("spanbrake.recoveries", "{step}", "Recovery steps")
        meter.create_observable_counter(
            "spanbrake.exporter.dropped", [drops], "{span}", "Spans that the exporter gave up"
        )

    def look_for_provider(self) -> None:
        """The application may set its provider after our set-up."""
        if self._stand_in is not None and metrics.get_meter_provider() is not self._stand_in:
            self._stand_in, self.on = None, True

    def model_call(
        self,
        agent: str | None,
        provider: str | None,
        model: str | None,
        usage: Usage | None,
        cost: float | None,
        seconds: float | None,
        error_type: str | None,
        first_chunk: float | None = None,
    ) -> None:
        call = (attr.OPERATION, "chat"), (attr.PROVIDER, provider), (attr.REQUEST_MODEL, model)
        if usage is not None:
            self._tokens.record(usage.input, self._labels(agent, *call, (_TOKEN_TYPE, "input")))
            self._tokens.record(usage.output, self._labels(agent, *call, (_TOKEN_TYPE, "output")))
        if cost:
            self._cost.add(cost, self._labels(agent, *call))
        if first_chunk is not None:
            self._first_chunk.record(first_chunk, self._labels(agent, *call))
        if seconds is not None:
            labels = self._labels(agent, *call, (attr.ERROR_TYPE, error_type))
            self._model_seconds.record(seconds, labels)

    def tool_call(
        self, agent: str | None, tool: str | None, seconds: float, error_type: str | None
    ) -> None:
        labels = self._labels(agent, (attr.TOOL_NAME, tool), (attr.ERROR_TYPE, error_type))
        self._tool_seconds.record(seconds, labels)

    def run(self, agent: str | None, outcome: str, seconds: float, *, is_root: bool) -> None:
        labels = self._labels(agent, (attr.RUN_OUTCOME, outcome))
        self._run_seconds.record(seconds, labels)
        if is_root:
            self._runs.add(1, labels)

    def loop(self, agent: str | None, kind: str, action: str) -> None:
        self._loops.add(1, self._labels(agent, (attr.LOOP_KIND, kind), (attr.LOOP_ACTION, action)))

    def failure(self, agent: str | None, failure_type: str) -> None:
        self._failures.add(1, self._labels(agent, (attr.FAILURE_TYPE, failure_type)))

    def recovery(self, agent: str | None, action: str) -> None:
        self._recoveries.add(1, self._labels(agent, (attr.RECOVERY_ACTION, action)))

    def _labels(self, agent: str | None, *labels: Label) -> Mapping[str, str]:
        return self._label_set(self.environment, agent, labels)

    def _bounded(
        self, environment: str, agent: str | None, labels: tuple[Label, ...]
    ) -> Mapping[str, str]:
        """A model can invent tool names, and each new one would be a new time series."""
        bounded = {}
        for key, value in ((attr.ENVIRONMENT, environment), (attr.AGENT_NAME, agent), *labels):
            if value is not None:
                known = self._names.setdefault(key, set())
                if len(known) < _MOST_NAMES:
                    known.add(value)
                bounded[key] = value if value in known else "_OTHER"
        return bounded
