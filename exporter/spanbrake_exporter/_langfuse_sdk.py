"""Notices Langfuse's own SDK on a provider. The private names that this takes are all here."""

from typing import Any


def projects_on(provider: object) -> set[str]:
    """The public keys of the projects to which the SDK exports from this provider."""
    return _projects(getattr(provider, "_active_span_processor", None))


def projects_for(span: object) -> set[str]:
    """The same, for the provider of a span that is ending."""
    return _projects(getattr(span, "_span_processor", None))


def _projects(all_processors: Any) -> set[str]:
    return {
        getattr(processor, "public_key", "")
        for processor in getattr(all_processors, "_span_processors", ())
        if type(processor).__name__ == "LangfuseSpanProcessor"
    }
