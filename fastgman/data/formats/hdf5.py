"""HDF5 files, through h5py."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..array_layout import channels_first
from ..contents import Contents, Opener, Stream
from ..limits import LARGE_ARRAY, check_fits_memory
from ..messages import optional_module, parsing
from .named_arrays import Stored, contents_of_arrays

_BYTES_AT_ONCE = 2**26


def read(name: str, opener: Opener) -> Contents:
    h5py = optional_module("h5py", "hdf5")
    arrays: dict[str, Stored] = {}

    def add(key: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.shape:
            is_large = node.ndim >= 3 and node.nbytes >= LARGE_ARRAY
            arrays[key] = Stored(node.shape, partial(Stream, partial(rows, key)) if is_large else partial(whole, key))

    def read_each(keys: list[str]) -> Iterator[np.ndarray]:
        with parsing(name), opener() as file, h5py.File(file, "r") as root:
            for key in keys:
                check_fits_memory(root[key].nbytes, key)
                yield root[key][()]

    def whole(key: str) -> np.ndarray:
        (array,) = read_each([key])
        return array

    def rows(key: str) -> Iterator[tuple[str, np.ndarray]]:
        with parsing(name), opener() as file, h5py.File(file, "r") as root:
            node = root[key]
            channels_first(np.broadcast_to(0, node.shape))  # refuses an unclear layout
            at_once = 1 + _BYTES_AT_ONCE * len(node) // node.nbytes
            for start in range(0, len(node), at_once):
                for index, image in enumerate(node[start : start + at_once], start):
                    yield f"{key}, image {index}", image.copy()

    with opener() as file, h5py.File(file, "r") as root:
        root.visititems(add)
    return contents_of_arrays(arrays, read_each)
