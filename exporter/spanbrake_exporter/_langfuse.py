"""Maps a span to the attributes that Langfuse reads. ``docs/langfuse.md`` has the table."""

import re
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import orjson

from spanbrake_exporter import attributes as attr
from spanbrake_exporter._lineage import Place
from spanbrake_exporter._records import Attributes, Record
from spanbrake_exporter.faults import warn_once

_TYPES = {
    "chat": "generation",
    "text_completion": "generation",
    "generate_content": "generation",
    "embeddings": "embedding",
    "execute_tool": "tool",
    "retrieval": "retriever",
    "invoke_agent": "agent",
    "invoke_workflow": "chain",
}
_OUTPUTS = (attr.OUTPUT_MESSAGES, attr.TOOL_RESULT, "anthropic.tool_result.content")
_USAGE = ("gen_ai.usage.", "llm.token_count.", "llm.cost.")
_OLD_CACHE_WRITE = "gen_ai.usage.cache_creation.input_tokens"
_COSTS = {
    "input": attr.COST_INPUT,
    "input_cached_tokens": attr.COST_CACHE_READ,
    "input_cache_creation": attr.COST_CACHE_WRITE,
    "output": attr.COST_OUTPUT,
    "server_tools": attr.COST_FEES,
    "total": attr.COST,
}
_ERROR_OUTCOMES = ("failed", "loop", "budget", "turn_limit", "policy", "aborted", "interrupted")


def to_langfuse(
    record: Record, place: Place, environment: str | None, release: str | None
) -> Record:
    attributes = record.attributes.copy()
    resource = record.origin.resource
    kind = _type_of(attributes)
    level, message = _level(record)
    label = (
        attributes.get(attr.ENVIRONMENT)
        or environment
        or resource.get(attr.ENVIRONMENT)
        or resource.get("deployment.environment")
    )
    added = {
        "langfuse.observation.type": kind,
        "langfuse.observation.input": _take_input(attributes),
        "langfuse.observation.output": _take(attributes, _OUTPUTS),
        "langfuse.observation.level": level,
        "langfuse.observation.status_message": message,
        "langfuse.trace.name": place.trace_name,
        "langfuse.environment": label and _environment(str(label)),
        "langfuse.release": release or resource.get("service.version"),
        "langfuse.version": attributes.get(attr.AGENT_VERSION),
        attr.SESSION_ID: place.session,
        attr.USER_ID: place.user,
    }
    if attributes.get(attr.DUPLICATE) or kind in ("agent", "chain"):
        # Other libraries repeat their children's usage here, and Langfuse would add it up again.
        attributes = {key: value for key, value in attributes.items() if not key.startswith(_USAGE)}
    elif kind != "tool":
        added |= _generation(record)
    if attr.METADATA_PREFIX in "".join(attributes):  # seldom, and quicker than asking each key
        owner = "trace" if attributes.get(attr.ROOT) else "observation"
        for key in [key for key in attributes if key.startswith(attr.METADATA_PREFIX)]:
            name = key.removeprefix(attr.METADATA_PREFIX)
            added[f"langfuse.{owner}.metadata.{name}"] = attributes.pop(key)
    for key, value in added.items():
        if value is not None and key not in attributes:  # the application's own word stands
            attributes[key] = value
    mapped = record.with_attributes(attributes)
    mapped.parent_id = place.parent_id
    return mapped


def _type_of(attributes: Attributes) -> str | None:
    if attributes.get(attr.DUPLICATE):
        return "span"
    if attr.KIND in attributes:
        return "event" if attributes[attr.KIND] == "event" else "span"
    return _TYPES.get(str(attributes.get(attr.OPERATION)))  # Langfuse knows other dialects itself


def _take(attributes: Attributes, keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in attributes:
            return attributes.pop(key)
    return None


def _take_input(attributes: Attributes) -> Any:
    messages, system = attributes.get(attr.INPUT_MESSAGES), attributes.get(attr.SYSTEM_INSTRUCTIONS)
    if system and _is_json_list(system) and _is_json_list(messages):
        rest = attributes.pop(attr.INPUT_MESSAGES)[1:].lstrip()
        first = f'{{"role":"system","parts":{attributes.pop(attr.SYSTEM_INSTRUCTIONS)}}}'
        return f"[{first}{'' if rest == ']' else ','}{rest}"
    found = _take(attributes, (attr.INPUT_MESSAGES, attr.TOOL_ARGUMENTS))
    if found is None and attr.FAILURE_INPUT in attributes and attr.RUN_ID in attributes:
        # Only in our own runs: it would stop Langfuse from reading another dialect's keys.
        return attributes.pop(attr.FAILURE_INPUT)
    return found


def _is_json_list(value: object) -> bool:
    return isinstance(value, str) and value.startswith(("[{", "[]")) and value.endswith("]")


def _generation(record: Record) -> Attributes:
    attributes = record.attributes
    added: Attributes = {}
    if attr.INPUT_TOKENS in attributes or attr.OUTPUT_TOKENS in attributes:
        added["langfuse.observation.usage_details"] = orjson.dumps(_usage(attributes)).decode()
    if attr.COST in attributes:
        costs = {
            name: _number(attributes[key]) for name, key in _COSTS.items() if key in attributes
        }
        added["langfuse.observation.cost_details"] = orjson.dumps(costs).decode()
    if attr.TIME_TO_FIRST_CHUNK in attributes:
        wait = _number(attributes[attr.TIME_TO_FIRST_CHUNK])
        moment = datetime.fromtimestamp(min(record.start / 1e9 + wait, record.end / 1e9), UTC)
        added["langfuse.observation.completion_start_time"] = moment.isoformat()
    return added


def _usage(attributes: Attributes) -> dict[str, int]:
    """Buckets that do not overlap, since Langfuse adds them up."""

    def count(key: str) -> int:
        return int(_number(attributes[key])) if key in attributes else 0

    read = count(attr.CACHE_READ_TOKENS)
    written = count(attr.CACHE_WRITE_TOKENS) or count(_OLD_CACHE_WRITE)
    for_an_hour = min(count(attr.CACHE_WRITE_1H_TOKENS), written)
    fresh = count(attr.INPUT_TOKENS)
    if fresh >= read + written:  # some libraries report the fresh tokens alone
        fresh -= read + written
    cached = {
        "input_cached_tokens": read,
        "input_cache_creation": written - for_an_hour,
        "input_cache_creation_1h": for_an_hour,
    }
    # Reasoning stays inside output: as a bucket of its own, Langfuse has no price for it.
    usage = {"input": fresh, "output": count(attr.OUTPUT_TOKENS)}
    return usage | {name: tokens for name, tokens in cached.items() if tokens}


def _number(value: Any) -> float:
    try:
        number = float(value or 0)
    except (TypeError, ValueError, OverflowError):
        return 0.0
    return number if 0 < number < 2**53 else 0.0


def _level(record: Record) -> tuple[str | None, str | None]:
    get = record.attributes.get
    outcome = get(attr.RUN_OUTCOME) or get(attr.OUTCOME)
    if record.failed or outcome in _ERROR_OUTCOMES:
        # A recovery span carries the failure that it answers, but is not one itself.
        level = "WARNING" if get(attr.KIND) == "recovery" else "ERROR"
        reason = get(attr.FAILURE_REASON) or record.message or get(attr.ERROR_TYPE) or outcome
        words = filter(None, (reason, get(attr.FAILURE_MESSAGE)))
        return level, ": ".join(dict.fromkeys(map(str, words))) or None
    if action := get(attr.LOOP_ACTION):
        kind, count = get(attr.LOOP_KIND, "repeat"), get(attr.LOOP_COUNT, 0)
        return "WARNING", f"loop {action}: {kind}, count {count}"
    if limit := get(attr.BUDGET_SPENT):
        return "WARNING", f"budget spent: {limit}"
    if outcome and outcome != "completed":
        return "WARNING", str(outcome)
    return None, None


@lru_cache(maxsize=64)
def _environment(label: str) -> str:
    """A resource's label is not ours to refuse, so it is respelt for Langfuse."""
    spelt = re.sub(r"^(?:langfuse-?)+", "", re.sub(r"[^a-z0-9_-]+", "-", label.lower()))
    spelt = spelt[:40].strip("-") or "default"
    if spelt != label.lower():
        warn_once(f"Langfuse does not accept the environment {label!r}; it is sent as {spelt!r}.")
    return spelt
