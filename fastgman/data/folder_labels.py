"""The classes of single images in a folder or an archive."""

import json
import posixpath
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress

from ..errors import DataError
from .contents import Files, RawLabels
from .messages import listed, parsing

_STYLEGAN_FILE = "dataset.json"
_SPLIT_OR_SHARD = re.compile(
    r"|(train|test|val|eval|dev|part|shard|batch)(ing|id|idation)?[_-]?\d*|\d{5,}|.*\.(zip|tar|tgz|gz|bz2|xz)",
    re.IGNORECASE,
)


def labels_in(files: Files, images: Sequence[str]) -> RawLabels | None:
    """From StyleGAN's dataset.json, or WebDataset's .cls files, or else the images' folders."""
    by_name = _stylegan_labels(files)
    for image in images:
        if (name := posixpath.splitext(image)[0] + ".cls") in files:
            with parsing(name), files[name]() as file:
                by_name[image] = file.read().strip()
    if not by_name:
        return labels_of_folders(images)
    for image in images:
        if image not in by_name:
            raise DataError(f"{image} has no label in {_STYLEGAN_FILE} or in a .cls file, as others have")
    return RawLabels([by_name[image] for image in images])


def warn_of_missing_images(files: Files) -> None:
    """An unpacking that was cut short leaves fewer images than dataset.json lists."""
    with suppress(DataError):  # malformed labels stop only what needs them
        if missing := [name for name in _stylegan_labels(files) if name not in files]:
            warnings.warn(f"{_STYLEGAN_FILE} lists images that are not there: {listed(missing)}", stacklevel=2)


def _stylegan_labels(files: Files) -> dict[str, object]:
    by_name = {}
    for name in files:
        folder, _, base = name.rpartition("/")
        if base == _STYLEGAN_FILE:
            with parsing(name), files[name]() as file:
                index = json.load(file)
                pairs = index.get("labels") if isinstance(index, dict) else None
                for image, label in pairs or ():
                    by_name[posixpath.normpath(posixpath.join(folder, image.replace("\\", "/")))] = label
    return by_name


def labels_of_folders(images: Sequence[str]) -> RawLabels | None:
    """An image's class is the name of its folder, so train/cat and test/cat are one class.

    Where those names tell no classes apart, as in cat/images and dog/images, it is that of the folder above.
    """
    folders = [posixpath.dirname(image.replace("\\", "/")) for image in images]  # some Windows zips have backslashes
    return _labels_by(folders, images) or _labels_by(list(map(posixpath.dirname, folders)), images)


def _labels_by(folders: list[str], images: Sequence[str]) -> RawLabels | None:
    distinct = set(folders)
    top = posixpath.commonpath([folder.lstrip("/") for folder in distinct])
    named = {each for each in distinct if each != top and not _SPLIT_OR_SHARD.fullmatch(posixpath.basename(each))}
    if len(set(map(posixpath.basename, named))) < 2:
        return None
    # Beside the classes, a folder called "test" or 10000 is one more of them. Above them, it holds unlabelled images.
    depth = min(folder.count("/") for folder in named)
    for image, folder in zip(images, folders, strict=True):
        if folder == top or (folder not in named and folder.count("/") < depth):
            raise DataError(f"{image} is in no class's folder, as the images in {min(named)} are")
    return RawLabels(list(map(posixpath.basename, folders)))
