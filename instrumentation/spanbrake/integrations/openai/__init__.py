"""The ``openai`` SDK. ``instrument()`` and ``agent()`` install this by themselves."""

from spanbrake.integrations.openai.seams import install

__all__ = ["install"]
