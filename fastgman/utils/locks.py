"""Locks between processes."""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryFile

from filelock import FileLock


def file_lock(path: Path, wait_seconds: float) -> AbstractContextManager[object]:
    """Take the lock, to be released by `with`. It raises TimeoutError if another process keeps the lock that long.

    On a disk without flock, as some cluster file systems are, nothing is locked. A marker file is no substitute,
    because it would outlive a killed process.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path).acquire(timeout=wait_seconds) if _can_lock(path.parent) else nullcontext()


def _can_lock(folder: Path) -> bool:
    """Ask the disk itself, since some versions of filelock take its refusal for another holder."""
    if sys.platform != "win32":
        import fcntl

        with TemporaryFile(dir=folder, prefix=".") as probe:
            try:
                fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
    return True
