"""Enforces the capture level on every span that leaves, whichever library made it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache
from itertools import filterfalse
from typing import Any

from spanbrake_exporter import attributes as attr
from spanbrake_exporter._plain import is_secret
from spanbrake_exporter._records import Attributes, Origin, Record, is_agent_span
from spanbrake_exporter._redaction import REDACTED, Secrecy, describe_media, redact, secrecy_of
from spanbrake_exporter.content import Scrubbed, Scrubber, parse_structure

_CONTENT_LIMIT = 262_144  # characters, for content that other libraries recorded
_MOST_KEYS = 10_000
_SHORT = 256  # characters. Short values come again and again, so their verdicts are cached

# Content wherever it appears. Each entry also covers the keys beneath it.
_CONTENT = {
    attr.INPUT_MESSAGES,
    attr.OUTPUT_MESSAGES,
    attr.SYSTEM_INSTRUCTIONS,
    attr.TOOL_DEFINITIONS,
    attr.TOOL_ARGUMENTS,
    attr.TOOL_RESULT,
    attr.FAILURE_MESSAGE,
    attr.FAILURE_INPUT,
    attr.FAILURE_CONTEXT,
    attr.CONTENT_PREFIX.rstrip("."),
    *"""
    exception.message exception.stacktrace error.message error.msg error.stack
    gen_ai.prompt gen_ai.completion gen_ai.content gen_ai.retrieval.documents gen_ai.retrieval.query
    gen_ai.tool.description gen_ai.agent.description gen_ai.evaluation.explanation
    anthropic.tool_result.content
    input.value output.value llm.input_messages llm.output_messages llm.prompts llm.choices
    llm.prompt_template llm.tools llm.function_call llm.invocation_parameters llm.request.functions
    retrieval.documents reranker.query reranker.input_documents reranker.output_documents
    embedding.embeddings tool.parameters tool.description tool.json_schema
    traceloop.entity.input traceloop.entity.output traceloop.prompt
    ai.prompt ai.response.text ai.response.toolCalls ai.response.object ai.response.reasoning
    ai.toolCall.args ai.toolCall.result ai.value ai.values ai.embedding ai.embeddings
    pydantic_ai.all_messages all_messages_events tool_arguments tool_response final_result
    model_request_parameters request_data response_data
    langfuse.observation.input langfuse.observation.output langfuse.observation.status_message
    langfuse.observation.metadata langfuse.trace.input langfuse.trace.output
    mlflow.spanInputs mlflow.spanOutputs gcp.vertex.agent.llm_request gcp.vertex.agent.llm_response
    gcp.vertex.agent.tool_call_args gcp.vertex.agent.tool_response
    user_prompt tool_input tool_parameters full_command new_context
    """.split(),  # noqa: SIM905
}
_CONTENT_BRANCHES = tuple(f"{key}." for key in _CONTENT)
# On an agent's span, text under a key that ends in one of these words is content too.
_CONTENT_WORD = re.compile(
    r"(?:^|[._])(?:prompts?|completions?|messages?|msg|contents?|inputs?|outputs?|arguments|args"
    r"|kwargs|parameters|results?|responses?|request|answer|question|query|text|body|payload|error"
    r"|instructions?|goal|backstory|description|thinking|reasoning|thoughts?|preview|events|command"
    r"|documents?|context|history|summary|metadata)(?:\.\d+)?$",
    re.IGNORECASE,
)
# Names, numbers and ids, which are never scrubbed: a user id may well be an email address.
_PLAIN = {
    value
    for name, value in vars(attr).items()
    if name.isupper() and isinstance(value, str) and value not in _CONTENT
} | {"exception.type", "exception.escaped", "gen_ai.prompt.name"}
_PLAIN_BRANCHES = ("gen_ai.usage.", "anthropic.usage.", "llm.token_count.")


class _Key(Enum):
    PLAIN = auto()
    CONTENT = auto()
    AGENT_CONTENT = auto()
    SECRET = auto()
    OTHER = auto()


_OTHER = _Key.OTHER  # looked up once: an enum member is slow to reach


@lru_cache(maxsize=_MOST_KEYS)
def _classify(key: str) -> _Key:
    if key in _PLAIN or key.startswith(_PLAIN_BRANCHES):
        return _Key.PLAIN
    if key in _CONTENT or key.startswith(_CONTENT_BRANCHES):
        return _Key.CONTENT
    if not key.startswith("spanbrake.") and _CONTENT_WORD.search(key):
        return _Key.AGENT_CONTENT
    return _OTHER if secrecy_of(key) is Secrecy.NONE else _Key.SECRET


def _worth_a_look(attributes: Attributes, content: bool) -> list[str]:
    """The keys whose values may have to change. Most spans have none, and are not even copied."""
    keys = []
    for key in filterfalse(_PLAIN.__contains__, attributes):
        kind = type(value := attributes[key])
        if kind is Scrubbed and content and key in _CONTENT:
            continue
        if _classify(key) is not _OTHER or not (kind is int or _is_harmless(value)):
            keys.append(key)
    return keys


class Privacy:
    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber

    def apply(self, record: Record, capture: str) -> Record:
        """``record`` as it may leave at this level. The original is left as it is."""
        content = capture == "all" or (capture == "failures" and record.failed)
        attributes, name = record.attributes, _without_credentials(str(record.name))
        unknown = _worth_a_look(attributes, content)
        if not (unknown or record.message or record.events or record.links) and name == record.name:
            return record
        is_agent = is_agent_span(attributes, record.origin.scope)
        clean = record.with_attributes(self._filter(attributes, unknown, content, is_agent))
        clean.name = name
        if record.message:
            clean.message = self._status(record, content)
        if record.events:
            clean.events = [
                event._replace(
                    name=_without_credentials(str(event.name)),
                    attributes=self._event(event.name, event.attributes, content, is_agent),
                )
                for event in record.events
            ]
        if record.links:
            clean.links = [
                link._replace(
                    attributes=self._filter(link.attributes, link.attributes, content, is_agent)
                )
                for link in record.links
            ]
        return clean

    def origin(self, origin: Origin) -> Origin:
        """A resource can hold the command line, and the command line a key."""
        return replace(
            origin,
            resource=self._filter(origin.resource, origin.resource, False, False),
            scope_attributes=self._filter(
                origin.scope_attributes, origin.scope_attributes, False, False
            ),
        )

    def _status(self, record: Record, content: bool) -> str:
        if content:
            return str(self._scrub(record.message))
        attributes = record.attributes
        thrown = (event.attributes.get("exception.type") for event in reversed(record.events))
        reason = attributes.get(attr.FAILURE_REASON) or attributes.get(attr.ERROR_TYPE)
        return str(reason or next(filter(None, thrown), ""))

    def _event(
        self, name: str, attributes: Attributes, content: bool, is_agent: bool
    ) -> Attributes:
        if not (is_agent or str(name).startswith("gen_ai.")):
            return self._filter(attributes, attributes, content, False)
        # Libraries put whole messages into events, under keys of their own choosing.
        return {
            key: value if is_plain else self._scrub(value, key)
            for key, value in attributes.items()
            if (is_plain := _is_number(value) or _classify(key) is _Key.PLAIN) or content
        }

    def _filter(
        self, attributes: Attributes, keys: Any, content: bool, is_agent: bool
    ) -> Attributes:
        kept = attributes.copy()
        for key in keys:
            value = attributes[key]
            kind = _classify(key)
            if kind is _Key.PLAIN:
                continue
            is_content = kind is _Key.CONTENT or (
                kind is _Key.AGENT_CONTENT and is_agent and not _is_number(value)
            )
            if not is_content:
                kept[key] = _guard(key, value)
            elif not content:
                del kept[key]
            elif type(value) is not Scrubbed:
                kept[key] = self._scrub(value, key)
        return kept

    def _scrub(self, value: Any, key: str = "") -> Any:
        if is_secret(secrecy_of(key), value):
            return REDACTED
        if type(value) is Scrubbed or _is_number(value):
            return value
        if isinstance(value, str):
            structure = parse_structure(value)
            if structure is None:
                return self._scrubber.text(value, _CONTENT_LIMIT)
            value = structure
        return self._scrubber.json(value, _CONTENT_LIMIT)


def _is_harmless(value: object) -> bool:
    return (
        type(value) is str and len(value) <= _SHORT and _short_without_credentials(value) == value
    )


def _is_number(value: object) -> bool:
    return value is None or isinstance(value, int | float)


def _guard(key: str, value: Any) -> Any:
    """A value that is not content keeps its type and loses only credentials."""
    secrecy = secrecy_of(key)
    if isinstance(value, tuple | list):
        flags = ("", *(item if str(item).startswith("--") else "" for item in value))
        return tuple(_guard(flag or key, item) for flag, item in zip(flags, value, strict=False))
    if secrecy is not Secrecy.NONE and is_secret(secrecy, value):
        return REDACTED
    if isinstance(value, str):
        return _without_credentials(value)
    if isinstance(value, Mapping):
        return {name: _guard(name, item) for name, item in value.items()}
    if isinstance(value, bytes) and len(value) > 1024:
        return describe_media("bytes", len(value))
    return value


def _without_credentials(text: str) -> str:
    return _short_without_credentials(text) if len(text) <= _SHORT else _redact_whole(text)


def _redact_whole(text: str) -> str:
    return redact(text, len(text), personal=False)[0]


_short_without_credentials = lru_cache(maxsize=4096)(_redact_whole)
