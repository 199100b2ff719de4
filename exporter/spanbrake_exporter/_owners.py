"""Tells whether the process that holds part of the spool is still alive.

Each holder locks one byte of a shared file. The system releases the lock however the process ends,
and a child does not inherit it. Unlike a process id, this works between containers on one volume.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

# Never closed: closing any descriptor of a file releases all of this process's locks on it.
_files: dict[tuple[int, int], int] = {}
# A process's own locks never stand in its way, so its holders are looked up here.
_held: set[tuple[int, int]] = set()

if sys.platform == "win32":
    import msvcrt

    def _lock(file: int, byte: int, *, shared: bool = False) -> None:
        os.lseek(file, byte, os.SEEK_SET)
        msvcrt.locking(file, msvcrt.LK_NBLCK, 1)

    def _unlock(file: int, byte: int) -> None:
        os.lseek(file, byte, os.SEEK_SET)
        msvcrt.locking(file, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _lock(file: int, byte: int, *, shared: bool = False) -> None:
        fcntl.lockf(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB, 1, byte)

    def _unlock(file: int, byte: int) -> None:
        fcntl.lockf(file, fcntl.LOCK_UN, 1, byte)


class Owner:
    def __init__(self, path: Path) -> None:
        self.id = int.from_bytes(os.urandom(5)) + 1
        self._path = path
        self._locked: int | None = None
        self._has_left = False

    def appear(self) -> None:
        file = self._file()
        if file != self._locked and not self._has_left:
            _lock(file, self.id)
            self._locked = file
            _held.add((os.getpid(), self.id))

    def leave(self) -> None:
        self._has_left = True
        _held.discard((os.getpid(), self.id))
        if self._locked is not None:
            with suppress(OSError):
                _unlock(self._locked, self.id)

    def is_alive(self, other: int) -> bool:
        if (os.getpid(), other) in _held:
            return True
        file = self._file()
        try:
            _lock(file, other, shared=True)
        except OSError:
            return True
        _unlock(file, other)
        return False

    def _file(self) -> int:
        with suppress(FileNotFoundError, KeyError):
            status = self._path.stat()
            return _files[status.st_dev, status.st_ino]
        file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        status = os.fstat(file)
        return _files.setdefault((status.st_dev, status.st_ino), file)
