"""The loop detector, its thresholds, and the types that a rule of your own needs."""

from spanbrake.guard.loops import (
    Call,
    Finding,
    History,
    LoopDetector,
    Rule,
    Step,
    Thresholds,
    Verdict,
)

__all__ = ["Call", "Finding", "History", "LoopDetector", "Rule", "Step", "Thresholds", "Verdict"]
