"""One small agent, traced by each of the libraries whose spans spanbrake reads.

It searches for the same thing eight times, calls a tool that fails, and answers. Each function
takes the provider that is to get the spans, and the scripted server.
"""

import asyncio
from collections import defaultdict
from contextlib import contextmanager

from opentelemetry import trace

from spanbrake.testing import Reply, ToolCall

MODEL = "claude-haiku-4-5"
SECRET = "marker-7f3a"  # in the prompt, the arguments, the results, the error and the answer
PROMPT = f"Find {SECRET}"
SEARCHES = 8
TURNS = SEARCHES + 2
USAGE = {
    "input_tokens": 5,
    "cache_read_input_tokens": 100,
    "cache_creation_input_tokens": 20,
    "output_tokens": 10,
}
TURN_COST = (5 * 1 + 100 * 0.1 + 20 * 1.25 + 10 * 5) / 1e6


def script(request):
    turn = sum(message["role"] == "assistant" for message in request["messages"])
    if turn > SEARCHES:
        return Reply(f"No {SECRET}.", usage=USAGE)
    wanted = "search" if turn < SEARCHES else "fetch"
    name = next(t["name"] for t in request["tools"] if t["name"].split("__")[-1] == wanted)
    return Reply(ToolCall(name, {"query": SECRET}), usage=USAGE)


def search(query: str) -> str:
    """Search."""
    return f"Nothing about {query}"


def fetch(query: str) -> str:
    """Fetch."""
    raise TimeoutError(f"no answer for {query}")


class _Switch(trace.TracerProvider):
    """OpenLLMetry's hooks outlive ``uninstrument``, and keep their first provider."""

    provider = trace.NoOpTracerProvider()

    def get_tracer(self, name, *args, **kwargs):
        return _SwitchedTracer(self, name)


class _SwitchedTracer(trace.Tracer):
    def __init__(self, switch, name):
        self._tracer = lambda: switch.provider.get_tracer(name)

    def start_span(self, *args, **kwargs):
        return self._tracer().start_span(*args, **kwargs)

    def start_as_current_span(self, *args, **kwargs):
        return self._tracer().start_as_current_span(*args, **kwargs)


_switches = defaultdict(_Switch)


@contextmanager
def active(instrumentor, provider, **options):
    switch = _switches[type(instrumentor)]
    switch.provider = provider
    instrumentor.instrument(tracer_provider=switch, **options)
    try:
        yield
    finally:
        instrumentor.uninstrument()
        del switch.provider


def _langchain_agent(server):
    from langchain.agents import create_agent
    from langchain.agents.middleware import wrap_tool_call
    from langchain_anthropic import ChatAnthropic
    from langchain_core.messages import ToolMessage

    @wrap_tool_call
    def go_on(request, handler):
        try:
            return handler(request)
        except TimeoutError as error:
            return ToolMessage(str(error), tool_call_id=request.tool_call["id"], status="error")

    model = ChatAnthropic(model=MODEL, base_url=server.url, api_key="dummy")
    agent = create_agent(model, [search, fetch], middleware=[go_on], name="finder")
    agent.invoke({"messages": [("user", PROMPT)]})


def openinference(provider, server, **settings):
    from openinference.instrumentation import TraceConfig
    from openinference.instrumentation.langchain import LangChainInstrumentor

    with active(LangChainInstrumentor(), provider, config=TraceConfig(**settings)):
        _langchain_agent(server)


def openllmetry(provider, server):
    from opentelemetry.instrumentation.langchain import LangchainInstrumentor

    with active(LangchainInstrumentor(), provider):
        _langchain_agent(server)


def pydantic_ai(provider, server, **settings):
    from pydantic_ai import Agent, ModelRetry
    from pydantic_ai.capabilities import Instrumentation
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.instrumented import InstrumentationSettings
    from pydantic_ai.providers.anthropic import AnthropicProvider

    model = AnthropicModel(MODEL, provider=AnthropicProvider(api_key="dummy", base_url=server.url))
    tracing = Instrumentation(InstrumentationSettings(tracer_provider=provider, **settings))
    agent = Agent(model, name="finder", tools=[search], capabilities=[tracing])

    @agent.tool_plain(name="fetch")
    def fetch_or_retry(query: str) -> str:
        raise ModelRetry(f"no answer for {query}")

    asyncio.run(agent.run(PROMPT))


def claude_code(server, environment):
    """The bundled CLI exports its spans itself, to wherever ``environment`` says."""
    from claude_agent_sdk import ClaudeAgentOptions, create_sdk_mcp_server, query, tool

    def as_tool(function):
        async def call(arguments):
            return {"content": [{"type": "text", "text": function(**arguments)}]}

        return tool(function.__name__, function.__doc__, {"query": str})(call)

    switches = """CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC DISABLE_TELEMETRY DISABLE_ERROR_REPORTING
        DISABLE_AUTOUPDATER CLAUDE_CODE_ENABLE_TELEMETRY CLAUDE_CODE_ENHANCED_TELEMETRY_BETA"""
    options = ClaudeAgentOptions(
        model=MODEL,
        tools=[],
        setting_sources=[],
        cwd=environment["HOME"],
        mcp_servers={"web": create_sdk_mcp_server("web", tools=[as_tool(search), as_tool(fetch)])},
        allowed_tools=["mcp__web__search", "mcp__web__fetch"],
        env={
            **dict.fromkeys(switches.split(), "1"),
            "ANTHROPIC_BASE_URL": server.url,
            "ANTHROPIC_API_KEY": "dummy",
            "CLAUDE_CONFIG_DIR": environment["HOME"],
            "OTEL_TRACES_EXPORTER": "otlp",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            **environment,
        },
    )

    async def run():
        async for _ in query(prompt=PROMPT, options=options):
            pass

    asyncio.run(run())
