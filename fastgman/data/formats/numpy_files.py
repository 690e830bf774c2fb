"""NumPy's files: one .npy, a folder of them, or an .npz."""

from collections.abc import Iterator
from functools import partial
from io import BytesIO
from math import prod
from typing import IO
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from ...errors import DataError
from ..contents import Contents, Files, Opener, Stream
from ..limits import check_fits_memory
from ..messages import parsing, warn_passed_over
from ..splits import is_held_out
from .named_arrays import (
    Stored,
    contents_of_arrays,
    contents_of_stack,
    image_count,
    is_label_name,
    is_one_image,
    named_as_images,
)

_LEAST_SIDE, _MOST_ELONGATED = 8, 8
_FLAT_DIGIT = 28 * 28
_LEAST_MAPPED_BYTES = 2**14


def read_npy(name: str, opener: Opener) -> Contents:
    array = _stored(name, opener)
    return Contents(array.read, count=image_count(array.shape))


def read_npz(name: str, opener: Opener) -> Contents:
    def read_each(keys: list[str]) -> Iterator[np.ndarray]:
        with parsing(name), opener() as file, ZipFile(file) as archive:
            for key in keys:
                check_fits_memory(archive.getinfo(f"{key}.npy").file_size, key)
                yield npy.read_array(archive.open(f"{key}.npy"), allow_pickle=False)

    def whole(key: str) -> np.ndarray:
        (array,) = read_each([key])
        return array

    with opener() as file, ZipFile(file) as archive:
        keys = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
        arrays = {key: Stored(_header(archive.open(f"{key}.npy"))[0], partial(whole, key)) for key in keys}
    return contents_of_arrays(arrays, read_each)


def in_folder(files: Files) -> dict[str, Contents]:
    """Those of the .npy files that hold images: one each, or several."""
    arrays = {name[:-4]: _stored(name, opener) for name, opener in files.items()}
    keys = [key for key, array in arrays.items() if not is_label_name(key) and _holds_images(array.shape)]
    if named := [key for key in named_as_images(keys) if image_count(arrays[key].shape)]:
        others = [key for key in keys if key not in named and not is_held_out(key)]
        warn_passed_over([f"{key}.npy" for key in others if image_count(arrays[key].shape)])
        keys = named
    # Alone, or beside a stack, an array of two axes is far likelier a table than an image.
    if len(keys) == 1 or any(image_count(arrays[key].shape) > 1 for key in keys):
        tables = [key for key in keys if len(arrays[key].shape) == 2]
        warn_passed_over([f"{key}.npy" for key in tables] if len(keys) > 1 else [])
        keys = [key for key in keys if len(arrays[key].shape) > 2]
    parts = {}
    for key in keys:
        name, shape = f"{key}.npy", arrays[key].shape
        is_single = len(shape) == 2 or is_one_image(shape)
        parts[name] = _one_image(name, arrays[key]) if is_single else contents_of_stack(arrays, key)
    return parts


def _holds_images(shape: tuple[int, ...]) -> bool:
    return min(shape) >= _LEAST_SIDE if len(shape) == 2 else image_count(shape) > 0


def _one_image(name: str, array: Stored) -> Contents:
    def item() -> Iterator[tuple[str, np.ndarray | Exception]]:
        rows, columns = array.shape[:2]
        if len(array.shape) == 2 and (rows != columns == _FLAT_DIGIT or rows > _MOST_ELONGATED * columns):
            raise DataError(f"{name} of shape {array.shape} looks like a table; reshape flat images, or add an axis")
        try:
            yield name, array.read()
        except DataError as error:
            yield name, error

    return Contents(lambda: Stream(item), count=1)


def _stored(name: str, opener: Opener) -> Stored:
    with parsing(name), opener() as file:
        shape, is_fortran, dtype = _header(file)
        offset = file.tell()

    @parsing(name)
    def read() -> np.ndarray:
        with opener() as file:
            # Mapping a file costs more than reading one image, and a file in an archive is in memory already.
            if isinstance(file, BytesIO) or dtype.hasobject or prod(shape) * dtype.itemsize < _LEAST_MAPPED_BYTES:
                return npy.read_array(file, allow_pickle=False)
            return np.memmap(file, dtype, "r", offset, shape, "F" if is_fortran else "C")

    return Stored(shape, read)


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return npy.read_array_header_1_0(file) if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0(file)
