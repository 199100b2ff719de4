"""A short form of tests/benchmarks/soak.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parent / "benchmarks" / "soak.py"


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_and_threads_level_off_over_many_runs_of_which_some_never_close():
    command = [sys.executable, SOAK, "--runs", "100000", "--turns", "1", "--small", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.stdout, done.stderr
    result = json.loads(done.stdout)
    assert result["still_growing"] == [], done.stderr
    assert (result["lost"], result["same_ids"]) == (0, True)
    assert result["spans"] > 200_000
    assert result["scopes_never_left"] > 10_000
    assert "could not" not in done.stderr
