"""A short form of tests/benchmarks/fuzz.py."""

import subprocess
import sys
from pathlib import Path

import pytest

FUZZ = Path(__file__).parent / "benchmarks" / "fuzz.py"


@pytest.mark.slow
def test_no_parser_faults_on_damaged_input():
    done = subprocess.run([sys.executable, FUZZ, "--seconds", "1"], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    reports = done.stdout.splitlines()
    assert len(reports) == 8
    assert not [report for report in reports if ": 0 inputs" in report]
