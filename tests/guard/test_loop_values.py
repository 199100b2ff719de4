"""Any Python value can be an argument or a result, and the invariants that hold for all."""

import array
import dataclasses
import datetime
import decimal
import gc
import threading
import tracemalloc
from pathlib import Path

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spanbrake.guard.loops import LoopDetector, identify


@dataclasses.dataclass
class Point:
    x: object


class Model(pydantic.BaseModel):
    x: int


class Plain:
    def __init__(self, x):
        self.x = x


class Hostile:
    def __getattribute__(self, name):
        raise RuntimeError(name)

    def __repr__(self):
        raise RuntimeError


def circular(x):
    value = [x]
    value.append(value)
    return value


def nested(x, depth=5000):
    value = []
    for _ in range(depth):
        value = [value]
    return [x, value]


def doubling(x):
    value = [object()]
    for _ in range(30):
        value = [value, value]
    return [x, value]


READABLE = {
    "bytes": lambda x: b"\xff%d" % x,
    "nested bytes": lambda x: {"data": b"\xff%d" % x},
    "set": lambda x: {x, "a", (1, 2)},
    "huge int": lambda x: 10**5000 + x,
    "nan": lambda x: [float("nan"), x],
    "surrogate": lambda x: f"\ud800{x}",
    "odd keys": lambda x: {1: x, (2, 3): 4, None: 5, "\udfff": 6},
    "dataclass": Point,
    "pydantic": lambda x: [Model(x=x)],
    "plain object": Plain,
    "circular": circular,
    "decimal": decimal.Decimal,
    "path": lambda x: Path(str(x)),
    "date": lambda x: [datetime.date(2000 + x, 1, 1), {1}],
    "array": lambda x: array.array("i", [x]),
    "exception": ValueError,
    "blocks": lambda x: [{"type": "text", "text": "a"}, {"type": "image", "source": {"data": x}}],
}
UNREADABLE = {
    "object": lambda x: [x, object()],
    "lock": lambda x: [x, threading.Lock()],
    "generator": lambda x: [x, (i for i in range(3))],
    "hostile": lambda x: [x, Hostile()],
    "deep": nested,
}


def last_action(steps):
    detector = LoopDetector()
    for args, result in steps:
        action = detector.check("tool", args).action
        detector.record("tool", args, result)
    return action


@pytest.mark.parametrize("kind", READABLE | UNREADABLE)
def test_no_argument_disables_detection_or_hides_a_difference(kind):
    make = (READABLE | UNREADABLE)[kind]
    assert last_action((make(1), "same") for _ in range(6)) == "stop"
    assert identify("tool", make(1)).key != identify("tool", make(2)).key


@pytest.mark.parametrize("kind", READABLE)
def test_results_are_compared_by_value(kind):
    assert last_action(({}, READABLE[kind](1)) for _ in range(6)) == "stop"
    assert last_action(({}, READABLE[kind](i)) for i in range(6)) == "allow"


@pytest.mark.parametrize("make", [*UNREADABLE.values(), doubling, lambda _: Hostile()])
def test_unreadable_results_never_look_alike(make):
    assert last_action(({}, make(1)) for _ in range(3)) == "allow"


def test_an_iterator_is_not_consumed():
    rows = iter([1, 2])
    LoopDetector().record("tool", {"rows": rows}, rows)
    assert list(rows) == [1, 2]


def test_a_tool_may_change_its_arguments():
    detector = LoopDetector()
    for i in range(2):
        args = {"ids": [1]}
        call = identify("tool", args)
        args["ids"].append(i)
        detector.record_call(call, "same")
    assert detector.check("tool", {"ids": [1]}).action == "warn"


def test_text_blocks_equal_their_text():
    detector = LoopDetector()
    one = detector.record_call(identify("tool", {}), [{"type": "text", "text": "hello"}])
    other = detector.record_call(identify("tool", {}), "hello")
    assert (one.result_key, one.result_size) == (other.result_key, 5)


def test_memory_levels_off():
    detector = LoopDetector()

    def held_after(start):
        for i in range(start, start + 2000):
            detector.check(f"tool{i}", i)
            detector.record(f"tool{i}", i, "x" * (20_000 + i % 2))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = held_after(10_000), held_after(20_000)
    finally:
        tracemalloc.stop()
    assert late < early + 50_000


VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=10,
)
ARGS = st.sampled_from([{}, {"q": "red fox"}, {"q": "the red fox"}, {"q": "sleep 1"}, {"id": 1}])
TOOLS = st.sampled_from(["search", "edit", "shell"])
RESULTS = st.sampled_from(["", "ok", "[]", "pending", "no results", "Error: 503", "some text"])


def backwards(value):
    if isinstance(value, dict):
        return {key: backwards(value[key]) for key in reversed(value)}
    return [backwards(item) for item in value] if isinstance(value, list) else value


@given(VALUES)
def test_key_order_never_matters(value):
    assert last_action([(value, value), (backwards(value), backwards(value))] * 20) == "stop"
    assert identify("tool", value).key == identify("tool", backwards(value)).key


@given(st.lists(st.tuples(TOOLS, ARGS, RESULTS, st.booleans()), min_size=20, max_size=60))
def test_strictly_new_results_never_stop_a_run(steps):
    detector = LoopDetector()
    for number, (tool, args, result, is_error) in enumerate(steps):
        assert detector.check(tool, args).action == "allow"
        detector.record(tool, args, f"{result} #{number}", is_error)


@given(st.lists(st.tuples(TOOLS, ARGS, RESULTS, st.booleans()), min_size=1, max_size=8))
def test_any_fixed_round_of_steps_is_warned_and_then_stopped(lap):
    lap = list({(step[0], str(step[1])): step for step in lap}.values())
    detector = LoopDetector()
    found = []
    for tool, args, result, is_error in lap * 41:
        found.append(detector.check(tool, args).action)
        detector.record(tool, args, result, is_error)
    assert "warn" in found[: found.index("stop")]
