from opentelemetry import trace
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from spanbrake.testing import capture_spans


def test_spans_are_sorted_by_operation_and_outlive_the_block():
    before = trace.get_tracer_provider()
    with capture_spans() as captured:
        tracer = captured.provider.get_tracer("test")
        for name in ("chat", "execute_tool", "invoke_agent"):
            tracer.start_span(name, attributes={"gen_ai.operation.name": name}).end()
        tracer.start_span("query").end()
        assert trace.get_tracer_provider() is before

    groups = (captured.models, captured.tools, captured.agents)
    assert [span.name for (span,) in groups] == ["chat", "execute_tool", "invoke_agent"]
    assert len(captured.spans) == 4
    captured.clear()
    assert captured.spans == []


def test_options_go_to_the_provider():
    with capture_spans(sampler=ALWAYS_OFF) as captured:
        captured.provider.get_tracer("test").start_span("dropped").end()
    assert captured.spans == []
