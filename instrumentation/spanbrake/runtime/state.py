"""What ``instrument()`` set up. Without it nothing is recorded, but the guards still hold."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.context import Context

from spanbrake.guard.classify import Rule
from spanbrake.tracing.recorder import Recorder
from spanbrake.tracing.sdk import watch_global_providers
from spanbrake_exporter.faults import is_on, report_fault

if TYPE_CHECKING:
    from spanbrake.approvals import Approvals
    from spanbrake.tracing.pipeline import Pipeline


@dataclass(slots=True)
class Setup:
    recorder: Recorder = field(default_factory=Recorder)
    pipeline: Pipeline | None = None
    home: Path | None = None
    approvals: Approvals | None = None
    failure_rules: Sequence[Rule] = ()
    baggage: Sequence[str] = ()
    must_look: bool = False

    def start_span(
        self,
        name: str,
        attributes: Mapping[str, Any],
        *,
        context: Context | None = None,
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
        start_time: int | None = None,
        links: Sequence[trace.Link] = (),
    ) -> trace.Span:
        if self.pipeline is not None:
            try:
                tracer = self.pipeline.tracer()
                return tracer.start_span(name, context, kind, attributes, links, start_time)
            except Exception:
                report_fault("start a span")
        return trace.INVALID_SPAN


current = Setup()


@cache
def watch_providers() -> bool:
    """Have each set-up join the providers that the application sets after it. False if
    OpenTelemetry cannot be made to tell, so that each run has to look as it starts."""
    return watch_global_providers(look_for_providers)


def look_for_providers() -> None:
    if current.pipeline is not None:
        current.pipeline.look_for_provider()
    if current.recorder.metrics is not None:
        current.recorder.metrics.look_for_provider()


def operator_forbids_stops() -> bool:
    """The operators' switches, which win over code."""
    mode = os.environ.get("SPANBRAKE_MODE", "")
    return mode.strip().lower() == "observe" or is_on("SPANBRAKE_DISABLED")
