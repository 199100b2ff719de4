"""The ``anthropic`` SDK. ``instrument()`` and ``agent()`` install this by themselves."""

from spanbrake.integrations.anthropic.seams import install

__all__ = ["install"]
