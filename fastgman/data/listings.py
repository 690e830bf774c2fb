"""The files in a folder tree, a zip or a tar, in one order for all three."""

import os
import posixpath
import re
import shutil
import tarfile
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from threading import Lock
from typing import IO, BinaryIO
from urllib.parse import unquote
from zipfile import ZipFile

from ..errors import DataError
from ..utils.files import RECORD
from ..utils.run_files import CHECKPOINT, CURVES, GRIDS, METRICS, PICTURE, VERSIONS
from .contents import Files, Opener
from .limits import LARGEST_PACKED_IMAGE, check_fits_memory
from .messages import listed, parsing

# HEIC and JPEG XL need a Pillow plugin. They are listed so that a folder of them is refused, not passed over.
IMAGE_SUFFIXES = (
    ".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".jxl",
    ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp",
)  # fmt: skip
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")

_GRID = re.compile(rf"((?:.*/)?){GRIDS}/step-\d{{7,}}(-seed-.*)?\.png")  # the group is the run's folder
_COPIED_AT_ONCE = 2**24


def is_image_file(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def is_run_folder(folder: Path) -> bool:
    """It may have lost its checkpoint."""
    return (folder / CHECKPOINT).exists() or ((folder / METRICS).exists() and (folder / VERSIONS).exists())


def in_folder(folder: Path) -> Files:
    with parsing(folder.name):
        files: Files = {name: partial(_open, folder, name) for name in _walk(folder)}
    if folder.resolve().name == GRIDS and is_run_folder(folder.resolve().parent):
        files = {name: opener for name, opener in files.items() if not _GRID.fullmatch(f"{GRIDS}/{name}")}
    return _users_files(files)


def in_archive(name: str, opener: Opener, stack: ExitStack) -> Files:
    """The files can be opened until `stack` is closed. Nothing is unpacked under its own name."""
    with parsing(name):
        file = stack.enter_context(opener())
        members = _in_zip(file) if name.lower().endswith(".zip") else _in_tar(file, stack)
        found = [(path, partial(_unpacked, path, size, read)) for path, size, read in members]
        files = _users_files(dict(found))
    repeated = [path for path, count in Counter(path for path, _ in found).items() if count > 1 and path in files]
    if repeated:
        warnings.warn(f"{name} has several files named {listed(repeated)}; only the last of each is read", stacklevel=2)
    return files


def _open(folder: Path, name: str) -> BinaryIO:
    return open(os.path.join(folder, name), "rb")


def _walk(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise error

    seen: set[str] = set()  # links may lead in a circle
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        prefix = Path(parent).relative_to(folder).as_posix()
        yield from (name if prefix == "." else f"{prefix}/{name}" for name in files)


_Member = tuple[str, int, Callable[[], bytes]]  # the path, the unpacked size, and what reads it


def _in_zip(file: BinaryIO) -> Iterator[_Member]:
    archive = ZipFile(file)
    for member in archive.infolist():
        if not member.is_dir():
            yield member.filename, member.file_size, partial(archive.read, member)


def _in_tar(file: BinaryIO, stack: ExitStack) -> Iterator[_Member]:
    with tarfile.open(fileobj=file) as archive:
        stream = archive.fileobj
        plain = file if stream is file else _decompressed(stream, stack)  # type: ignore[arg-type]
    plain.seek(0)
    archive = stack.enter_context(tarfile.open(fileobj=plain, mode="r:"))  # noqa: SIM115
    lock = Lock()

    def read(member: tarfile.TarInfo) -> bytes:
        with lock:
            unpacked = archive.extractfile(member)
            return unpacked.read() if unpacked else b""

    members = archive.getmembers()
    # tarfile takes a damaged or missing header for the end of the archive, which is really marked by zeros.
    plain.seek(archive.offset)
    rest = plain.read(_COPIED_AT_ONCE)
    if len(rest) < tarfile.BLOCKSIZE or rest.strip(b"\0"):
        raise DataError(f"the tar is truncated or damaged after {len(members):,} files")
    for member in members:
        if not member.isdir():
            yield posixpath.normpath(member.name), member.size, partial(read, member)


def _decompressed(stream: IO[bytes], stack: ExitStack) -> IO[bytes]:
    """A temporary copy. In a compressed stream, every step backwards would start again from its beginning."""
    copy = stack.enter_context(TemporaryFile())  # noqa: SIM115
    room = shutil.disk_usage(gettempdir()).free // 2
    stream.seek(0)
    while block := stream.read(_COPIED_AT_ONCE):
        if copy.tell() + len(block) > room:
            raise DataError(f"it unpacks to over half of the free space in {gettempdir()}; unpack it, or set TMPDIR")
        copy.write(block)
    return copy


def _unpacked(name: str, size: int, read: Callable[[], bytes]) -> BinaryIO:
    if size > LARGEST_PACKED_IMAGE:
        if is_image_file(name):
            raise DataError(f"it unpacks to {size:,} bytes, and the limit is {LARGEST_PACKED_IMAGE:,}")
        check_fits_memory(size, name, "unpack the archive")
    return BytesIO(read())


def _is_hidden(part: str) -> bool:
    return (part.startswith(".") and part not in (".", "..")) or part == "__MACOSX"


def _users_files(files: Files) -> Files:
    """Sorted, without hidden files and what runs have written."""
    written = _written_by_runs(files)
    names = [name for name in files if name not in written and not any(map(_is_hidden, name.split("/")))]
    names.sort(key=lambda name: unicodedata.normalize("NFC", name))  # macOS stores accents decomposed
    return {name: files[name] for name in names}


def _written_by_runs(files: Files) -> set[str]:
    """A run that is saved among its images would otherwise train on its own samples when it resumes."""
    grids = {name: match[1] for name in files if "step-" in name and (match := _GRID.fullmatch(name))}
    runs = {*grids.values(), *_folders_with(CHECKPOINT, files)}
    runs |= _folders_with(METRICS, files) & _folders_with(VERSIONS, files)
    written = {*grids, *(run + name for run in runs for name in (PICTURE, CURVES))}
    outputs: set[str] = set()  # the files and folders that commands such as `sample` wrote below a run
    for folder in _folders_with(RECORD, files):
        if folder.startswith(tuple(runs)):
            with files[folder + RECORD]() as record:
                outputs.update(folder + unquote(line.partition(b" ")[0], errors="surrogateescape") for line in record)
    return written | {name for name in files if outputs and outputs & {name, posixpath.dirname(name)}}


def _folders_with(file: str, files: Files) -> set[str]:
    """Each is empty or ends in "/"."""
    return {name.removesuffix(file) for name in files if name == file or name.endswith(f"/{file}")}
