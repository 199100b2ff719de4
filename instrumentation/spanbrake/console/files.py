"""Writing the files that commands are asked for."""

import os

from spanbrake.console.main import CommandError


def write_private(path: str | os.PathLike[str], data: bytes) -> None:
    """Write a file. A new one is for its owner alone, since it may hold captured content."""
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
