"""NumPy's files: one .npy, a folder of them, or an .npz."""

from collections.abc import Iterator
from functools import lru_cache, partial
from io import BytesIO
from math import prod
from typing import IO, Literal
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from ...errors import DataError
from ..contents import Contents, Files, Items, Opener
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
    is_plane,
    looks_like_table,
    named_as_images,
)

_Header = tuple[tuple[int, ...], bool, np.dtype]  # the shape, whether the order is Fortran's, and the type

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
    grey_sizes = {arrays[key].shape[1:] for key in keys if image_count(arrays[key].shape) > 1}
    parts = {}
    for key in keys:
        name, shape = f"{key}.npy", arrays[key].shape
        if is_one_image(shape) and shape[1:] in grey_sizes:  # a short last shard, and not one colour image
            arrays[key] = _with_channel_axis(arrays[key])
        if len(shape) == 2 or is_one_image(arrays[key].shape):
            parts[name] = Contents(partial(_one_image, name, arrays[key]), count=1)
        else:
            parts[name] = contents_of_stack(arrays, key)
    return parts


def _with_channel_axis(array: Stored) -> Stored:
    return Stored((array.shape[0], 1, *array.shape[1:]), lambda: array.read()[:, None])


def _holds_images(shape: tuple[int, ...]) -> bool:
    return is_plane(shape) or image_count(shape) > 0


def _one_image(name: str, array: Stored) -> Items:
    if len(array.shape) == 2 and looks_like_table(array.shape):
        raise DataError(f"{name} of shape {array.shape} looks like a table; reshape flat images, or add an axis")
    try:
        return [(name, array.read())]
    except DataError as error:
        return [(name, error)]


def _stored(name: str, opener: Opener) -> Stored:
    with parsing(name), opener() as file:
        header = _header(file)
        return Stored(header[0], partial(_read, name, opener, header, file.tell()))


def _read(name: str, opener: Opener, header: _Header, offset: int) -> np.ndarray:
    shape, is_fortran, dtype = header
    order: Literal["C", "F"] = "F" if is_fortran else "C"
    if dtype.hasobject:
        raise DataError(f"{name} cannot be read: it holds Python objects, and no pickle is run")
    with parsing(name), opener() as file:
        # Mapping a file costs more than reading one image, and a file in an archive is in memory already.
        if isinstance(file, BytesIO) or prod(shape) * dtype.itemsize < _LEAST_MAPPED_BYTES:
            return np.frombuffer(file.read(), dtype, prod(shape), offset).reshape(shape, order=order)
        return np.memmap(file, dtype, "r", offset, shape, order)


def _header(file: IO[bytes]) -> _Header:
    is_first_version = npy.read_magic(file) == (1, 0)
    length = file.read(2 if is_first_version else 4)
    return _parsed(is_first_version, length + file.read(int.from_bytes(length, "little")))


@lru_cache(maxsize=64)
def _parsed(is_first_version: bool, header: bytes) -> _Header:
    """Parsing costs more than reading a small image, and the files of a set mostly have the same header."""
    return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(BytesIO(header))
