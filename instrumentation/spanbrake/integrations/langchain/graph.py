"""A compiled graph whose every use is a run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Unpack

from langgraph.errors import GraphBubbleUp, GraphRecursionError
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from spanbrake.integrations.framework import AgentOptions, Guard, Invocation
from spanbrake.integrations.langchain import callbacks
from spanbrake.integrations.langchain.tools import guard_tools
from spanbrake.runtime.generators import wrap_generator


def guard[G: Pregel[Any, Any, Any, Any]](graph: G, /, **options: Unpack[AgentOptions]) -> G:
    """Return a guarded copy of what ``create_agent()`` or ``StateGraph.compile()`` returned.

    It is a graph like any other, so it can be a node of another or be called by a tool.
    """
    if not isinstance(graph, Pregel):
        raise TypeError(
            "guard() takes what create_agent() or StateGraph.compile() returns, "
            f"not {type(graph).__name__}"
        )
    shared, kind = Guard(options), type(graph)

    def start(args: tuple[Any, ...], _: object) -> _GraphRun:
        return _GraphRun(shared.invocation(args[0].name))

    callbacks.install()
    for node in _tool_nodes(graph):
        guard_tools(node)
    # Every other way to run a graph goes through these two, and copies of it keep their class.
    methods = {name: wrap_generator(getattr(kind, name), start) for name in ("stream", "astream")}
    guarded = graph.copy()
    guarded.__class__ = type(kind.__name__, (kind,), methods)
    return guarded


class _GraphRun:
    """An invocation as ``wrap_generator`` takes it."""

    def __init__(self, invocation: Invocation) -> None:
        self._invocation, self.begin = invocation, invocation.begin

    def saw(self, item: object) -> None:
        """What the graph yields is the application's affair."""

    def end(self, error: BaseException | None) -> None:
        if isinstance(error, GraphRecursionError):
            self._invocation.note_limit("recursion_limit", error)
            self._invocation.end(None, "turn_limit")
        elif isinstance(error, GraphBubbleUp):  # an interrupt or a handoff, and no failure
            self._invocation.end(None)
        else:
            self._invocation.end(error)


def _tool_nodes(runnable: object) -> Iterator[ToolNode]:
    if isinstance(runnable, ToolNode):
        yield runnable
    elif isinstance(runnable, Pregel):
        for node in runnable.nodes.values():
            for part in (node.bound, *node.subgraphs):
                yield from _tool_nodes(part)
    else:  # with_config(), with_retry(), with_fallbacks() and the | operator
        fields = getattr(runnable, "__dict__", {})
        parts = [fields.get(name) for name in ("bound", "runnable", "first", "last")]
        for part in filter(None, (*parts, *fields.get("fallbacks", ()), *fields.get("middle", ()))):
            yield from _tool_nodes(part)
