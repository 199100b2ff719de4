"""The never-raise guard: what happens when telemetry itself goes wrong.

Call sites use a plain ``try`` block, which costs nothing until it fails::

    try:
        record(reply)
    except Exception:
        report_fault("record a reply")
"""

import logging
import os

logger = logging.getLogger("spanbrake")

_MOST_WARNINGS = 1000
_said: set[str] = set()


def is_on(variable: str) -> bool:
    """Whether an environment variable is set to one of the usual spellings of yes."""
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")


def report_fault(action: str) -> None:
    """Log the exception being handled, once per action; re-raise it under ``SPANBRAKE_STRICT``."""
    if is_on("SPANBRAKE_STRICT"):
        raise
    if _is_new(action):
        logger.warning(
            "spanbrake could not %s. The application is not affected.", action, exc_info=True
        )


def warn_once(message: str) -> None:
    """Log a warning, unless the same words were logged before."""
    if _is_new(message):
        logger.warning("%s", message)


def forget_warnings() -> None:
    """Let every warning be said again, as after a fresh start."""
    _said.clear()


def _is_new(key: str) -> bool:
    if key in _said or len(_said) >= _MOST_WARNINGS:
        return False
    _said.add(key)
    return True
