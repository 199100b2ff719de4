"""These fail when a private name that we rely on moves."""

from opentelemetry import metrics, trace
from opentelemetry.sdk.trace import SpanLimits, TracerProvider

from spanbrake.integrations.anthropic import install
from spanbrake.tracing.sdk import value_length_limit
from support.agents import run_program


def test_the_installed_anthropic_is_covered_in_full():
    assert install() == []


def test_the_opentelemetry_names_are_where_we_look():
    provider = TracerProvider(span_limits=SpanLimits(max_span_attribute_length=77))
    assert value_length_limit(provider.get_tracer("t").start_span("s")) == 77
    assert "_set_tracer_provider" in trace.set_tracer_provider.__code__.co_names
    assert "_set_meter_provider" in metrics.set_meter_provider.__code__.co_names


def test_start_up_needs_no_network_and_names_what_an_sdk_lacks():
    done = run_program("""
        import sys
        from anthropic.lib.tools import _beta_functions as tools, _beta_runner as runner
        del runner.BaseSyncToolRunner, tools.BetaFunctionTool
        events = []
        sys.addaudithook(lambda event, _: event.startswith("socket.") and events.append(event))
        import spanbrake
        spanbrake.instrument()
        print([event for event in events if event != "socket.gethostname"])
    """)
    assert done.stdout.strip() == "[]"
    assert "tool runner" in done.stderr
