"""Loop detection: is the agent still getting anywhere? ``docs/loops.md`` describes the rules."""

from spanbrake.guard.loops.detector import LoopDetector
from spanbrake.guard.loops.history import History
from spanbrake.guard.loops.steps import Call, Step, identify
from spanbrake.guard.loops.thresholds import Thresholds
from spanbrake.guard.loops.verdicts import Finding, Rule, Verdict

__all__ = [
    "Call",
    "Finding",
    "History",
    "LoopDetector",
    "Rule",
    "Step",
    "Thresholds",
    "Verdict",
    "identify",
]
