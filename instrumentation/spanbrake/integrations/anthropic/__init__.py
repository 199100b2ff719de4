"""The ``anthropic`` SDK. ``instrument()`` and ``agent()`` install this by themselves."""


def install() -> list[str]:
    """Hook what this version has. Returns what it leaves uncovered."""
    from spanbrake.integrations.anthropic import seams  # the message format alone needs no SDK

    return seams.install()
