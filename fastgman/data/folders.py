"""Which set of images a folder or an archive holds, when it has files of several kinds."""

import os
import posixpath
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from ..errors import DataError
from .contents import Contents, Files, Items, Opener, RawLabels, joined, no_images
from .folder_labels import labels_in, labels_of_folders, warn_of_missing_images
from .formats import cifar, hdf5, idx, numpy_files, parquet, pixel_csv
from .listings import ARCHIVE_SUFFIXES, in_archive, is_archive, is_image_file
from .messages import listed, parsing, warn_passed_over
from .splits import training_split

FORMATS = "a folder, zip or tar of images; a .npy, .npz, HDF5, parquet, IDX or pixel CSV file; or a CIFAR folder"

Reader = Callable[[str, Opener], Contents]

_READERS: dict[tuple[str, ...], Reader] = {
    (".npy",): numpy_files.read_npy,
    (".npz",): numpy_files.read_npz,
    (".h5", ".hdf5", ".hdf"): hdf5.read,
    (".parquet",): parquet.read,
    (".csv", ".tsv", ".csv.gz"): pixel_csv.read,
}
_UNREAD_IMAGES = (
    ".arw", ".cr2", ".cr3", ".dcm", ".dds", ".dib", ".dng", ".exr", ".fits", ".hdr", ".ico", ".j2c", ".jpf", ".jpx",
    ".mpo", ".nef", ".nii", ".nii.gz", ".orf", ".pam", ".pcx", ".pfm", ".psd", ".qoi", ".raf", ".svg", ".svs",
)  # fmt: skip
_UNREAD_SETS = (".7z", ".arrow", ".mat", ".mdb", ".rar", ".tfrecord", ".tfrecords")
_BULK_SUFFIXES = (*chain(*_READERS), *_UNREAD_SETS, ".idx", ".pickle", ".pkl", ".pt")
# As downloads leave them: 0042 with no suffix, a.jpg.1, a.jpg?width=200 or a.jpg_large.
_MISNAMED_IMAGE = re.compile(r"[^.]*\d[^.]*|.*\.(jpe?g|png|webp|gif)(\.\d+|[?&:_-][^.]*)", re.IGNORECASE)
_FEW = 16  # so few pictures may be only the previews of a set that is in another file
_LEAST_SET_BYTES = 2**12
_MOST_LISTED_BYTES = 2**30  # of compressed tars beside pictures: they must be decompressed even to be listed


class _Packed(NamedTuple):
    """A set of images in files that are no pictures."""

    names: list[str]
    contents: Contents


def contents_of_file(name: str, opener: Opener, stack: ExitStack) -> Contents:
    """Of one file, by its suffix. IDX files have none."""
    if is_archive(name):
        return contents_of_files(in_archive(name, opener, stack), None)
    if is_image_file(name):
        return _pictures({name: opener}, [name])
    for suffixes, read in _READERS.items():
        if name.lower().endswith(suffixes):
            return _guarded(read, name, opener)
    return no_images(f"it is of no kind that can be read, and does not begin as an IDX file does; give {FORMATS}")


def contents_of_files(files: Files, stack: ExitStack | None) -> Contents:
    """Nothing that holds images is left out in silence. Archives are opened only if there is a `stack` for them."""
    pictures = [name for name in files if is_image_file(name)]
    others = {name: opener for name, opener in files.items() if not is_image_file(name)}
    # Among pictures, a public set counts only where it is usually unpacked, near the top.
    public = [found for find in (idx.find, cifar.find) if (found := find(others, anywhere=not pictures))]
    if len(public) > 1:
        raise DataError("it has several sets of images, IDX files and CIFAR's; give the folder of one")
    if public:
        warn_passed_over(pictures)
        return public[0]

    sets, unread = _packed_sets(others, pictures, stack)
    larger = [each for each in sets if each.contents.count is None or each.contents.count > len(pictures)]
    # A repository of parquet files has pictures for its web page. Anywhere else, pictures may be what is meant.
    is_repository = all(each.names[0].lower().endswith(".parquet") for each in larger)
    if len(larger) > 1 or (larger and pictures and not is_repository):
        raise _several_sets(larger, pictures)
    if not larger and not pictures:
        unreadable = f" that can be read ({listed(unread)})" if unread else ""
        return no_images(f"it holds no images{unreadable}; give {FORMATS}")
    if not larger and len(pictures) < _FEW:
        _check_not_previews(files, pictures, sets)
    unread += [name for each in sets if each not in larger for name in each.names]
    warn_passed_over(unread + pictures if larger else unread)
    return larger[0].contents if larger else _pictures(files, pictures)


def _pictures(files: Files, names: list[str]) -> Contents:
    def items() -> Items:
        warn_of_missing_images(files)
        return [(name, files[name]) for name in names]

    return Contents(items, lambda: labels_in(files, names), len(names))


def _check_not_previews(files: Files, pictures: list[str], sets: list[_Packed]) -> None:
    """Refuse a few pictures beside a much larger file that may be the set, in a form that cannot be read."""
    in_sets = {name for each in sets for name in each.names}
    data_files = [name for name in _with_suffix(files, _BULK_SUFFIXES) if name not in in_sets]
    if not data_files:
        return
    most = max(_LEAST_SET_BYTES, 2 * sum(_size(name, files[name]) for name in pictures))
    if large := [name for name in data_files if _size(name, files[name]) > most]:
        raise DataError(
            f"its few pictures ({listed(pictures, 2)}) may be only previews of what is in {listed(large, 2)}. "
            "Give the path of that file, or move it out of the folder"
        )


def _size(name: str, opener: Opener) -> int:
    with parsing(name), opener() as file:
        return file.seek(0, os.SEEK_END)


def _several_sets(larger: list[_Packed], pictures: list[str]) -> DataError:
    rivals = [listed(each.names, 2) for each in larger]
    if pictures:
        rivals.append(f"fewer in image files, {listed(pictures, 2)}")
    hint = ", or unpack the archive again if that was cut short" if is_archive(larger[0].names[0]) else ""
    return DataError(f"it has several sets of images ({'; '.join(rivals)}). Give the path of one{hint}")


def _packed_sets(files: Files, pictures: list[str], stack: ExitStack | None) -> tuple[list[_Packed], list[str]]:
    """A set for each kind of file that holds any images, and the files that may hold some and are not read."""
    sets: list[_Packed] = []
    unread = list(_with_suffix(files, _UNREAD_IMAGES + _UNREAD_SETS))
    unread += [name for name in files if _MISNAMED_IMAGE.fullmatch(posixpath.basename(name))]

    def add(found: Files, open_set: Callable[[Files], _Packed | None]) -> None:
        try:
            if found and (packed := open_set(found)):
                sets.append(packed)
        except DataError:
            if len(pictures) < _FEW:
                raise
            unread.extend(found)

    for suffixes, read in _READERS.items():
        add(_with_suffix(files, suffixes), partial(_shards, read))
    archives = _with_suffix(files, ARCHIVE_SUFFIXES)
    compressed_tars = [name for name in archives if not name.lower().endswith((".zip", ".tar"))]
    is_slow = len(pictures) >= _FEW and sum(_size(name, files[name]) for name in compressed_tars) > _MOST_LISTED_BYTES
    if stack is None or sets or is_slow:
        unread += archives
    else:
        add(archives, partial(_archives, pictures, stack))
    return sets, unread


def _with_suffix(files: Files, suffixes: tuple[str, ...]) -> Files:
    return {name: opener for name, opener in files.items() if name.lower().endswith(suffixes)}


def _shards(read: Reader, files: Files) -> _Packed | None:
    """The set in files of one kind. Those that hold several images give only their training split."""
    if read is numpy_files.read_npy:
        parts = numpy_files.in_folder(files)
    else:
        parts = {name: part for name, opener in files.items() if (part := _guarded(read, name, opener)).count}
    if not parts:
        return None
    if read is parquet.read or any(part.count != 1 for part in parts.values()):
        parts = {name: parts[name] for name in training_split(parts)}
    if read is parquet.read:
        parquet.check_shards(parts)
    whole = joined(parts)

    def labels() -> RawLabels | None:
        return whole.labels() or labels_of_folders([name for name in parts for _ in range(parts[name].count or 0)])

    return _Packed(list(parts), replace(whole, labels=labels))


def _archives(pictures: list[str], stack: ExitStack, archives: Files) -> _Packed | None:
    """The set in all the archives together, unless the pictures beside them are their contents."""
    files = {
        f"{archive}/{name}": member
        for archive, opener in archives.items()
        for name, member in in_archive(archive, opener, stack).items()
    }
    contents = contents_of_files(files, None)
    packed = [name for name in files if is_image_file(name)]
    is_unpacked = set(map(posixpath.basename, packed)) <= set(map(posixpath.basename, pictures))
    if contents.count == 0 or (contents.count == len(packed) <= len(pictures) and is_unpacked):
        return None
    return _Packed(list(archives), contents)


def _guarded(read: Reader, name: str, opener: Opener) -> Contents:
    with parsing(name):
        contents = read(name, opener)
    return replace(contents, images=parsing(name)(contents.images), labels=parsing(name)(contents.labels))
