"""Failures grouped like with like."""

import re
from dataclasses import dataclass
from functools import lru_cache

from spanbrake_exporter.store import Failure

FINISHED = ("completed", "recovered")
UNDECIDED = ("running", "cancelled")  # neither a success nor a failure
_NUMBER = re.compile(r"(?<![\w.])\d[\d,]*(?:\.\d+)?(?:st|nd|rd|th)?")


@dataclass(slots=True)
class FailureGroup:
    """Failures of one type, tool and exception whose reasons differ only in their numbers."""

    type: str
    tool: str
    error_type: str
    latest: Failure
    count: int = 0
    runs: int = 0
    finished_runs: int = 0  # that finished in spite of it
    ended_runs: int = 0  # that did not finish, and had it as their last failure
    lost_usd: float = 0.0  # spent by those
    spent_usd: float = 0.0  # spent by all its runs up to the failure


def group_failures(failures: list[Failure]) -> list[FailureGroup]:
    """Groups, costliest first. ``failures`` are newest first."""
    groups: dict[tuple[str, ...], FailureGroup] = {}
    counted: set[tuple[str, ...]] = set()
    ended: set[str] = set()
    for failure in failures:
        like = failure.type, failure.tool, failure.error_type
        key = (*like, _pattern(failure.reason))
        group = groups.get(key) or groups.setdefault(key, FailureGroup(*like, failure))
        group.count += 1
        # A cost is the run's so far, so only a run's last failure counts, in a group or at all.
        if (failure.run_id, *key) not in counted:
            counted.add((failure.run_id, *key))
            group.runs += 1
            group.spent_usd += failure.cost_usd
            group.finished_runs += failure.run_outcome in FINISHED
        if failure.run_id not in ended and failure.run_outcome not in FINISHED + UNDECIDED:
            ended.add(failure.run_id)
            group.ended_runs += 1
            group.lost_usd += failure.cost_usd
    return sorted(groups.values(), key=lambda g: (-g.lost_usd, -g.spent_usd, -g.count))


@lru_cache(maxsize=4096)
def _pattern(reason: str) -> str:
    return _NUMBER.sub("#", reason)
