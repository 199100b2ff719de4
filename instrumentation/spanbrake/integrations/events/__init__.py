"""Explicit events, for runtimes that only offer callbacks. ``spanbrake.event`` is their name."""
