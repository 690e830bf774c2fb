"""IDX files, as MNIST and its relatives come."""

import gzip
import posixpath
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from math import prod
from typing import BinaryIO

import numpy as np

from ...errors import DataError
from ..contents import Contents, Files, RawLabels
from ..limits import check_fits_memory
from ..messages import listed, parsing

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IMAGES = re.compile(r"idx3.ubyte[^/]*$")
_USUAL_PLACE = re.compile(r"(([^/]+/)?raw/)?[^/]+")  # MNIST's own layout, or torchvision's MNIST/raw


def find(files: Files, anywhere: bool) -> Contents | None:
    """The training images among the files."""
    images = [name for name in files if _IMAGES.search(name)]
    images = [name for name in images if _USUAL_PLACE.fullmatch(name)] or (images if anywhere else [])
    training = [name for name in images if "train" in posixpath.basename(name).lower()] or images
    if tests := [name for name in map(posixpath.basename, training) if "t10k" in name or "test" in name.lower()]:
        raise DataError(f"the folder has only test images ({tests[0]}); to train on those, give the file's path")
    # An unpacked file beside its .gz is the same data. The loop ends on the .gz, whose checksum guards it.
    distinct = {name.removesuffix(".gz"): name for name in training}
    if len(distinct) > 1:
        raise DataError(f"the folder has several sets of images ({listed(distinct.values())}); give the path of one")
    return contents_of(files, *distinct.values()) if distinct else None


def is_idx(files: Files, name: str) -> bool:
    with parsing(name), _opened(files, name) as file:
        return _is_magic(file.read(4))


def contents_of(files: Files, name: str) -> Contents:
    """The images in one of the files, with the labels in the file that is named after it."""

    def images() -> np.ndarray:
        array = _read(files, name)
        return array[:, None] if array.ndim == 3 else array

    def labels() -> RawLabels | None:
        beside = [each for each in labels_names(name) if each in files]
        return RawLabels(_read(files, beside[0])) if beside else None

    return Contents(images, labels)


def labels_names(name: str) -> list[str]:
    """What the file of an image file's labels may be called."""
    stem = re.sub(r"images(?=.idx3)", "labels", name.removesuffix(".gz")).replace("idx3", "idx1")
    return [stem, f"{stem}.gz"] if "idx3" in name else []


@contextmanager
def _opened(files: Files, name: str) -> Iterator[BinaryIO | BufferedIOBase]:
    with files[name]() as file:
        yield gzip.GzipFile(fileobj=file) if name.lower().endswith(".gz") else file


def _is_magic(start: bytes) -> bool:
    return len(start) == 4 and start[:2] == b"\0\0" and start[2] in _DTYPES


def _read(files: Files, name: str) -> np.ndarray:
    with parsing(name), _opened(files, name) as file:
        magic = file.read(4)
        if not _is_magic(magic):
            raise DataError(f"{name} does not begin as an IDX file does")
        dtype, shape = np.dtype(_DTYPES[magic[2]]), struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
        expected = prod(shape) * dtype.itemsize
        check_fits_memory(expected, f"the array in {name}")
        body = file.read(expected + 1)
    if len(body) != expected:
        found = f"{len(body):,}" if len(body) < expected else "more"
        raise DataError(f"{name} is damaged: its header promises {expected:,} bytes and {found} follow")
    return np.frombuffer(body, dtype).reshape(shape)
