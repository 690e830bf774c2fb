"""HDF5 files, through h5py."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from typing import Any

import numpy as np

from ...errors import DataError
from ..array_layout import channels_first
from ..contents import Contents, Opener, Stream
from ..limits import LARGE_ARRAY, check_fits_memory
from ..messages import optional_module, parsing
from .named_arrays import Stored, contents_of_arrays, named_as_images

_BYTES_AT_ONCE = 2**26


def read(name: str, opener: Opener) -> Contents:
    h5py = optional_module("h5py", "hdf5")
    arrays: dict[str, Stored] = {}

    @contextmanager
    def opened() -> Iterator[Any]:
        # By its path if it has one, since HDF5 finds the files that this one refers to from there.
        with parsing(name), opener() as file, h5py.File(file if isinstance(file, BytesIO) else file.name, "r") as root:
            yield root

    def add(key: str, node: Any) -> None:
        if not isinstance(node, h5py.Dataset) or node.shape is None:
            return
        if is_packed and node.is_virtual:  # which would crash h5py
            raise DataError(f"{key} in {name} is put together from other files; unpack the archive")
        is_large = node.ndim >= 3 and node.nbytes >= LARGE_ARRAY
        arrays[key] = Stored(node.shape, partial(Stream, partial(rows, key)) if is_large else partial(whole, key))

    def read_each(keys: list[str]) -> Iterator[np.ndarray]:
        with opened() as root:
            for key in keys:
                node = root[key]
                check_fits_memory(node.nbytes, key)
                yield node[...]

    def whole(key: str) -> np.ndarray:
        (array,) = read_each([key])
        return array

    def rows(key: str) -> Iterator[tuple[str, np.ndarray]]:
        with opened() as root:
            node = root[key]
            channels_first(np.broadcast_to(0, node.shape))  # refuses an unclear layout
            at_once = 1 + _BYTES_AT_ONCE * len(node) // node.nbytes
            for start in range(0, len(node), at_once):
                for index, image in enumerate(node[start : start + at_once], start):
                    yield f"{key}, image {index}", image.copy()

    with opened() as root:
        is_packed = root.driver == "fileobj"
        root.visititems(add)
        for key in named_as_images(root):  # which may be a link, and those are not visited
            add(key, root[key])
    return contents_of_arrays(arrays, read_each)
