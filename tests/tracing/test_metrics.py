"""Metrics, through the real SDK, and the shipped alerts and dashboard against them."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON
from opentelemetry.trace import NonRecordingSpan, SpanContext, use_span
from prometheus_client import REGISTRY

import spanbrake
from spanbrake.recovery import Recovery
from spanbrake.testing import ApiError, capture_spans
from support.agents import COST, MODEL, REQUEST, calls, repeating, run_program, says, with_execute
from support.otlp import Receiver, Reply

ROOT = Path(__file__).parents[2]


class Meters:
    def __init__(self, *readers):
        self._reader = InMemoryMetricReader()
        self.provider = MeterProvider([self._reader, *readers], shutdown_on_exit=False)

    def points(self):
        data = self._reader.get_metrics_data()
        scopes = [scope for each in data.resource_metrics for scope in each.scope_metrics]
        return {m.name: m.data.data_points for scope in scopes for m in scope.metrics}

    def by(self, name, label, field="value"):
        sums = defaultdict(int)
        for point in self.points()[name]:
            sums[point.attributes.get(label)] += getattr(point, field)
        return sums


@spanbrake.tool
def search(query: str) -> str:
    return "nothing"


def work(api):
    """A run that recovers and has a sub-agent, one that loops, and one that fails."""
    api.script(ApiError(529), says(), says(), *repeating("search", 6, query="cats")[:-1])
    api.script(ApiError(400))
    with api.client() as client:
        with spanbrake.agent("lead", recovery=Recovery(first_delay=0)):
            client.messages.create(**REQUEST)
            with spanbrake.agent("helper"):
                list(client.messages.create(**REQUEST, stream=True))
        with pytest.raises(spanbrake.LoopDetected), spanbrake.agent("stuck") as run:
            with_execute(client, run, [search])
        for _ in range(7 - run.turns):  # whatever the stop left of the script
            with suppress(Exception):
                client.messages.create(**REQUEST)
    return run


@pytest.mark.parametrize("sampling", ["sampled", "never", "unsampled caller"])
def test_the_figures_do_not_depend_on_sampling(api, sampling):
    meters = Meters()
    caller = NonRecordingSpan(SpanContext(1, 1, is_remote=True))
    sampler = {"sampled": ALWAYS_ON, "never": ALWAYS_OFF}.get(sampling)
    with capture_spans(sampler=sampler) as captured, use_span(caller):
        spanbrake.instrument(
            tracer_provider=captured.provider, meter_provider=meters.provider, environment="prod"
        )
        stuck = work(api)
    assert bool(captured.spans) == (sampling == "sampled")
    cost = meters.by("spanbrake.cost", "gen_ai.agent.name")
    assert [cost["lead"], cost["helper"], cost["stuck"]] == pytest.approx(
        [COST, COST, stuck.cost_usd]
    )
    assert meters.by("spanbrake.cost", "gen_ai.request.model") == {MODEL: pytest.approx(8 * COST)}
    tokens = meters.by("gen_ai.client.token.usage", "gen_ai.token.type", "sum")
    assert tokens == {"input": 8000, "output": 800}
    errors = meters.by("gen_ai.client.operation.duration", "error.type", "count")
    assert errors == {None: 8, "BadRequestError": 1}
    assert meters.by("spanbrake.runs", "spanbrake.run.outcome") == {"recovered": 1, "loop": 1}
    timed = meters.by("gen_ai.invoke_agent.duration", "gen_ai.agent.name", "count")
    assert timed == {"lead": 1, "helper": 1, "stuck": 1}
    loops = meters.by("spanbrake.loops", "spanbrake.loop.action")
    assert loops == {"warn": stuck.tool_calls - 2, "stop": 1}
    failures = meters.by("spanbrake.failures", "spanbrake.failure.type")
    assert failures == {"transient": 1, "loop": 1, "permanent": 1}
    assert meters.by("spanbrake.recoveries", "spanbrake.recovery.action") == {"retry": 1}
    points = [point for points in meters.points().values() for point in points]
    assert {point.attributes["deployment.environment.name"] for point in points} == {"prod"}


@pytest.mark.parametrize("order", ["meters(); setup()", "setup(); meters()"])
def test_the_global_provider_is_used_whenever_it_is_set(order):
    done = run_program(f"""
        import spanbrake
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader

        reader = InMemoryMetricReader()
        meters = lambda: metrics.set_meter_provider(MeterProvider([reader]))
        setup = lambda: [spanbrake.instrument(destinations=[], environment=e) for e in "ab"]
        {order}
        with spanbrake.agent("clerk"):
            pass
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        print([p.value for m in scope.metrics if "runs" in m.name for p in m.data.data_points])
    """)
    assert (done.stdout, done.stderr) == ("[1]\n", "")


def test_invented_names_cannot_grow_the_series_without_end():
    meters = Meters()
    spanbrake.instrument(meter_provider=meters.provider, destinations=[])
    for number in range(250):
        with spanbrake.session(f"chat-{number}", user="u"), spanbrake.agent("clerk") as run:
            run.execute([{"type": "tool_use", "id": "1", "name": f"t{number}", "input": {}}], [])
    tools = meters.by("gen_ai.execute_tool.duration", "gen_ai.tool.name", "count")
    assert (len(tools), tools["_OTHER"]) == (201, 50)
    assert len(meters.points()["spanbrake.runs"]) == 1


def test_setting_up_again_counts_once_and_shutting_down_counts_no_more(api, caplog):
    meters = Meters()
    api.script(says(), calls("search"))
    for capture in ("off", "all"):
        spanbrake.instrument(meter_provider=meters.provider, destinations=[], capture=capture)
    with api.client() as client:
        client.messages.create(**REQUEST)
        spanbrake.shutdown()
        with spanbrake.agent("clerk"):
            client.messages.create(**REQUEST)
    assert meters.by("spanbrake.cost", "gen_ai.agent.name") == {None: pytest.approx(COST)}
    assert caplog.records == []


@pytest.fixture
def rejecting_backend(monkeypatch):
    with Receiver() as backend:
        backend.script(Reply.partial(1))
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", backend.url)
        yield
        spanbrake.shutdown()


@pytest.mark.usefixtures("rejecting_backend")
def test_spans_that_the_exporter_drops_are_counted():
    meters = Meters()
    spanbrake.instrument(meter_provider=meters.provider)
    search("cats")
    spanbrake.flush()
    assert meters.by("spanbrake.exporter.dropped", "reason") == {"rejected": 1}


def shipped_queries():
    """Each PromQL query, with the text that is filled in from its labels."""
    [group] = yaml.safe_load((ROOT / "monitoring/prometheus-alerts.yaml").read_text())["groups"]
    for rule in group["rules"]:
        yield rule["expr"], re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])
    dashboard = json.loads((ROOT / "monitoring/grafana-dashboard.json").read_text())
    for variable in dashboard["templating"]["list"][1:]:
        yield variable["query"], []
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            yield target["expr"], re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))


@pytest.mark.usefixtures("rejecting_backend")
def test_the_alerts_dashboard_and_manual_name_what_prometheus_gets(api):
    meters = Meters(PrometheusMetricReader())
    spanbrake.instrument(meter_provider=meters.provider)
    work(api)
    spanbrake.flush()
    labels_of = defaultdict(set)
    for family in REGISTRY.collect():
        for sample in family.samples:
            labels_of[sample.name].update(sample.labels)
    instruments = meters.points()
    meters.provider.shutdown()

    promql = {"sum", "by", "rate", "increase", "or", "and", "unless", "offset", "vector"}
    promql |= {"histogram_quantile", "label_values"}
    queried = set()
    for query, shown in shipped_queries():
        words = set(re.findall(r"\b[a-z_]\w*", re.sub(r'"[^"]*"|\[[^]]*]', "", query))) - promql
        [metric] = words & labels_of.keys()
        assert set(shown) <= words - {metric} <= labels_of[metric], query
        queried.add(metric)
    manual = (ROOT / "docs/metrics.md").read_text()
    assert len(instruments) == 11
    for name in instruments:
        assert f"`{name}`" in manual
        assert any(metric.startswith(name.replace(".", "_")) for metric in queried), name
