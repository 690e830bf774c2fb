"""Writing a file so that it is either whole or as it was, and never over a file that the user made."""

import glob
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import file_digest, sha256
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO
from urllib.parse import quote

from ..errors import RunError

# A hidden file beside the outputs, with a line for each one written: its name, its kind and its SHA-256.
# Lines are only ever appended, so writers need no lock, and the record moves with its folder.
RECORD = ".fastgman-outputs"

_ABANDONED_SECONDS = 3600
_NAME_CHARACTERS = 50  # of a target's name in its temporary one, which then fits in a file system's 255 bytes


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the path in any failure to write."""
    try:
        yield
    except OSError as error:
        raise RunError(f"{path} cannot be written: {error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete and on the disk. The last writer to finish wins."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        prefix = f".{path.name[:_NAME_CHARACTERS]}."
        _remove_abandoned(path.parent, prefix)
        partial = path.with_name(f"{prefix}{token_hex(4)}.partial")
        try:
            with partial.open("x+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Delete the temporary files of writers that were killed."""
    for partial in folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()


@dataclass(frozen=True)
class Output:
    """A file that the user asked for. Making one checks the path, so make it before any long work.

    An existing file is refused, unless `overwrite` is set or fastgman wrote those very bytes under that name, as an
    output of the same `kind`, such as "sample" or "export".
    """

    path: Path
    kind: str
    overwrite: bool = False

    def __post_init__(self) -> None:
        self._check()

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """As `replacing`, and the result is recorded as fastgman's."""
        with replacing(self.path) as file:
            yield file
            self._check()  # the user may have saved a file there in the meantime
            file.seek(0)
            _record(self.path, self.kind, _digest_of_file(file))

    def write(self, contents: bytes) -> None:
        """Write the whole file at once."""
        with self.open() as file:
            file.write(contents)

    def _check(self) -> None:
        path = self.path
        with writing(path):
            if path.exists() and not path.is_file():
                raise RunError(f"{path} cannot be written: it exists, and is not a file")
            folder = next(parent for parent in path.absolute().parents if parent.exists())
            if not folder.is_dir() or not os.access(folder, os.W_OK):
                raise RunError(f"{path} cannot be written: {folder} is not a folder that you may write to")
            if os.path.lexists(path) and not self.overwrite and not is_own_output(path, self.kind):
                raise RunError(
                    f"{path} exists, and is not an unchanged {self.kind} that fastgman wrote there; "
                    "choose another name, or replace it with --overwrite (overwrite=True)"
                )


def record_folder(path: Path, kind: str) -> None:
    """Record a whole folder of files as one output. Its line goes beside it, so that it holds only those files."""
    _record(path, kind, _digest(path))


def is_own_output(path: Path, kind: str) -> bool:
    """Whether fastgman wrote the file or folder as an output of this kind, and nobody has changed it since."""
    label = _label(path, kind)
    with suppress(OSError):
        lines = [line for line in (path.parent / RECORD).read_bytes().splitlines() if line.startswith(label)]
        if lines and not path.is_symlink():  # a file with no line, which may be a large data set, is never read
            return label + _digest(path) in lines
    return False


def visible_names(folder: Path) -> list[str]:
    """What a folder holds, less hidden files such as those that file managers leave."""
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def _record(path: Path, kind: str, digest: bytes) -> None:
    # Without its line, an output is only refused the next time.
    with suppress(OSError), (path.parent / RECORD).open("ab") as record:
        record.write(_label(path, kind) + digest + b"\n")


def _label(path: Path, kind: str) -> bytes:
    return "".join(f"{quote(os.fsencode(word))} " for word in (path.name, kind)).encode()


def _digest(path: Path) -> bytes:
    if path.is_dir():
        entries = (os.fsencode(name) + _digest(path / name) for name in visible_names(path))
        return sha256(b"/".join(entries)).hexdigest().encode()
    with path.open("rb") as file:
        return _digest_of_file(file)


def _digest_of_file(file: BinaryIO) -> bytes:
    return file_digest(file, "sha256").hexdigest().encode()  # type: ignore[call-overload]
