"""Writing any number of samples in constant memory: as grids, as single pictures, or as one array."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..data.pictures import from_pixels
from ..errors import RunError, SettingError
from ..utils.files import replacing, writing
from .pictures import write_grid

_PIXELS_IN_A_GRID = 2**24


def write_samples(batches: Iterable[Tensor], count: int, out: str, columns: int | None = None) -> str:
    """Write `count` samples to a .png, a .npy or a folder, and say where they are."""
    path = Path(out).expanduser()
    if path.suffix.lower() == ".npy":
        return _write_array(iter(batches), count, path)
    images = chain.from_iterable(batches)
    if path.suffix.lower() == ".png":
        return _write_grids(images, count, path, columns)
    if path.suffix and not (path.is_dir() or out.endswith(("/", os.sep))):
        raise SettingError(f"out must be a .png file, a .npy file or a folder/; got {out!r}")
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise RunError(f"{path} is not empty, and old pictures would mix with the new ones; choose a new folder")
        for index, image in enumerate(images):
            from_pixels(image.numpy()).save(path / f"{index:0{len(str(count - 1))}d}.png")
    return str(path)


def _write_array(batches: Iterator[Tensor], count: int, path: Path) -> str:
    first = next(batches)
    header = np.lib.format.header_data_from_array_1_0(first.numpy()) | {"shape": (count, *first.shape[1:])}
    with replacing(path) as file:
        np.lib.format.write_array_header_1_0(file, header)
        for batch in chain([first], batches):
            file.write(batch.numpy().tobytes())
    return str(path)


def _write_grids(images: Iterator[Tensor], count: int, path: Path, columns: int | None) -> str:
    """More than one picture can hold go to numbered pages."""
    first = next(images)
    room = _PIXELS_IN_A_GRID // first[0].numel()
    room, images = max(room - room % (columns or 1), columns or 1), chain([first], images)
    pages = -(-count // room)
    for page in range(pages):
        name = path.with_stem(f"{path.stem}-{page + 1:0{len(str(pages))}d}") if pages > 1 else path
        write_grid(torch.stack(list(islice(images, room))), name, columns)
    return f"{pages:,} pictures, up to {name}" if pages > 1 else str(path)
