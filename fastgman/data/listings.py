"""Finding the image files in a folder tree or a zip, in one order for both."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO
from zipfile import ZipFile, ZipInfo

from ..errors import DataError
from ..utils.run_files import CHECKPOINT, CURVES, GRIDS, PICTURE
from .limits import LARGEST_ZIPPED_IMAGE

Opener = Callable[[], BinaryIO]

# HEIC and JPEG XL need a Pillow plugin. They are listed so that a folder of them is refused, not passed over.
SUFFIXES = frozenset([
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".jxl", ".pbm", ".pgm", ".png",
    ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp",
])  # fmt: skip


def in_folder(folder: Path) -> list[tuple[str, Opener]]:
    return [(name, partial(_open, folder, name)) for name in _images_among(_walk(folder))]


def in_zip(archive: ZipFile) -> list[tuple[str, Opener]]:
    members = {member.filename: member for member in archive.infolist() if not member.is_dir()}
    return [(name, partial(_unpack, archive, members[name])) for name in _images_among(members)]


def _open(folder: Path, name: str) -> BinaryIO:
    return open(os.path.join(folder, name), "rb")


def _unpack(archive: ZipFile, member: ZipInfo) -> BinaryIO:
    if member.file_size > LARGEST_ZIPPED_IMAGE:
        raise DataError(f"it unpacks to {member.file_size:,} bytes, and the limit is {LARGEST_ZIPPED_IMAGE:,}")
    return BytesIO(archive.read(member))


def _walk(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise error

    seen: set[str] = set()  # links may lead in a circle
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_is_wanted, folders))
        prefix = Path(parent).relative_to(folder).as_posix()
        yield from (name if prefix == "." else f"{prefix}/{name}" for name in files)


def _is_wanted(part: str) -> bool:
    return part == "." or not (part.startswith(".") or part == "__MACOSX")


def _images_among(names: Iterable[str]) -> list[str]:
    wanted = [name for name in names if all(map(_is_wanted, name.split("/")))]
    # A run that is saved among the images would otherwise train on its own samples when it resumes.
    runs = [name.removesuffix(CHECKPOINT) for name in wanted if name.rpartition("/")[2] == CHECKPOINT]
    made = tuple(start for run in runs for start in ([run] if run else [PICTURE, CURVES, f"{GRIDS}/"]))
    images = [name for name in wanted if os.path.splitext(name)[1].lower() in SUFFIXES and not name.startswith(made)]
    return sorted(images, key=lambda name: unicodedata.normalize("NFC", name))  # macOS stores accents decomposed
