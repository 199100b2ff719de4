"""Outside programs and clean child processes."""

import os
import shutil

import pytest

_INHERITED = ("PATH", "LANG", "TMPDIR", "SYSTEMROOT", "SPANBRAKE_HOME", "SPANBRAKE_STRICT")

# So long that only a flush or an exit hook sends anything; and time enough on a loaded machine.
PATIENT = {"SPANBRAKE_FLUSH_INTERVAL": 600, "SPANBRAKE_EXIT_TIMEOUT": 60}


def missing(reason):
    """Skip the test for want of something. CI installs everything, so there it is a failure."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(name):
    return shutil.which(name) or missing(f"{name} is not on PATH")


def clean_env(**variables):
    """An environment for a child process that holds no key, proxy or endpoint of this machine."""
    kept = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return {**kept, **{name: str(value) for name, value in variables.items()}}
