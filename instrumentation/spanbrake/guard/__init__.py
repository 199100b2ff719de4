"""Loops, budgets, policy, failure classes and recovery: pure logic, with no OTel and no I/O."""
