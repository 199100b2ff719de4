"""The recovery benchmark in small, with short waits."""

import asyncio

import pytest

import spanbrake
from benchmarks.recovery import Arm, measure

pytestmark = pytest.mark.slow


def test_recovery_completes_more_runs_and_never_repeats_a_payment():
    spanbrake.instrument(destinations=[])
    quick = {"recovery": spanbrake.Recovery(first_delay=0.01)}
    arms = [
        Arm("off", {"recovery": False}, {"max_retries": 0}),
        Arm("on", quick, has_fallbacks=True),
        Arm("control", quick, pay_is_idempotent=True),
    ]
    off, on, control = (asyncio.run(measure(arm, runs=40, seed=2, fault_rate=0.3)) for arm in arms)
    assert on["completed"] > off["completed"]
    assert off["paid_twice"] == on["paid_twice"] == 0 < control["paid_twice"]
