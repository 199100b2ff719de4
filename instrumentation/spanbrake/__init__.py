"""Trace AI agents with OpenTelemetry, and stop the ones that run away."""
