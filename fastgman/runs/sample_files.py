"""Writing any number of samples: as grids, as an animation, as single pictures, or as one array."""

import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from math import ceil, prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.conversions import from_pixels
from ..data.samples import is_image_shape
from ..errors import RunError, SettingError
from ..models.spec import RunSpec
from ..utils.files import Output, is_own_output, record_folder, visible_names, writing
from .inputs import Request
from .pictures import captioned, class_captions, gif_bytes, grid, png_bytes, scale_for, square_columns

_KIND, _FOLDER_KIND = "file of samples", "folder of samples"
_PIXELS_IN_A_GRID, _PIXELS_IN_A_GIF = 2**24, 2**28
# What is written unless the caller says otherwise.
_SAMPLES, _SAMPLES_OF_A_CLASS, _WALKS, _ANIMATED_WALKS, _FRAMES = 64, 10, 8, 16, 24


class SampleFiles:
    """The file, pages or folder that samples go to. Every path is checked before the first sample is made."""

    def __init__(self, spec: RunSpec, out: str | os.PathLike[str], overwrite: bool) -> None:
        self._spec, self._path, self._overwrite = spec, Path(out).expanduser(), overwrite
        is_folder = self._path.is_dir() or os.fspath(out).endswith(("/", os.sep))
        self._suffix = "" if is_folder else self._path.suffix.lower()
        if self._suffix not in ("", ".png", ".gif", ".npy"):
            raise SettingError(f"out must be a .png file, a .gif file, a .npy file or a folder/; got {str(out)!r}")
        if self._suffix != ".npy" and not (spec.pixels and is_image_shape(spec.shape)):
            raise SettingError("this run's samples are not images, so out must be a .npy file")
        self._by_class = False

    def request(self, count: int | None, seed: int | None, label: Any, latents: Any, between: int | None) -> Request:
        """What to draw, with this kind of file's defaults for whatever is not given."""
        if between is None and self._suffix == ".gif":
            between = _FRAMES
        if count is None and latents is None:
            if self._spec.classes and self._suffix == ".png" and label is None and between is None:
                self._by_class = True
                label = [name for name in self._spec.classes for _ in range(_SAMPLES_OF_A_CLASS)]
            elif np.ndim(label) == 0:
                count = _ANIMATED_WALKS if self._suffix == ".gif" else _WALKS if between else _SAMPLES
        return Request(self._spec, count, seed, label, latents, between)

    def write(self, request: Request, batches: Iterator[Tensor]) -> list[Path]:
        """Write the request's samples, and return where they are."""
        images = chain.from_iterable(batches)
        if self._suffix == ".png":
            return self._write_grids(request, images)
        if self._suffix == ".gif":
            self._write_animation(request, images)
        elif self._suffix == ".npy":
            self._write_array(request.total, batches)
        else:
            self._write_folder(request.total, images)
        return [self._path]

    def _write_array(self, count: int, batches: Iterator[Tensor]) -> None:
        with Output(self._path, _KIND, self._overwrite).open() as file:
            first = next(batches).numpy()
            header = np.lib.format.header_data_from_array_1_0(first) | {"shape": (count, *first.shape[1:])}
            np.lib.format.write_array_header_1_0(file, header)
            file.write(first.tobytes())
            for batch in batches:
                file.write(batch.numpy().tobytes())

    def _write_grids(self, request: Request, images: Iterator[Tensor]) -> list[Path]:
        """What one picture cannot hold goes to numbered pages."""
        path, shape, classes = self._path, self._spec.shape, self._spec.classes
        most = max(1, _PIXELS_IN_A_GRID // prod(shape[1:]))
        columns = _SAMPLES_OF_A_CLASS if self._by_class else request.between
        columns = columns or square_columns(min(request.total, most), shape)
        scale = scale_for(columns, shape)
        rows = max(1, most // (columns * scale**2)) if request.total * scale**2 > most else request.total
        pages = ceil(request.total / (rows * columns))

        page_kind = f"page of {path.name}"
        numbered = (path.with_stem(f"{path.stem}-{page + 1:0{len(str(pages))}d}") for page in range(pages))
        if pages > 1:
            outputs = [Output(each, page_kind, self._overwrite) for each in numbered]
        else:
            outputs = [Output(path, _KIND, self._overwrite)]
        for page, output in enumerate(outputs):
            picture = grid(torch.stack(list(islice(images, rows * columns))), columns, scale)
            if self._by_class:
                picture = captioned([picture], rows=class_captions(classes, range(len(classes))[page * rows :][:rows]))
            output.write(png_bytes(picture))
        written = [output.path for output in outputs]
        self._remove_stale_pages(written, page_kind)
        return written

    def _remove_stale_pages(self, written: list[Path], page_kind: str) -> None:
        """Delete what is left of an earlier output of this name, which had another number of pages."""
        path = self._path
        names = re.compile(rf"{re.escape(path.stem)}(-\d+)?{re.escape(path.suffix)}")
        with writing(path):
            for other in set(path.parent.iterdir()) - set(written):
                if names.fullmatch(other.name) and is_own_output(other, _KIND if other == path else page_kind):
                    other.unlink()

    def _write_animation(self, request: Request, images: Iterator[Tensor]) -> None:
        """Each walk has a cell of the grid."""
        assert request.between
        shape, walks = self._spec.shape, request.total // request.between
        columns = square_columns(walks, shape)
        scale = scale_for(2 * columns, shape)  # half as wide as a still grid, since a GIF compresses badly
        pixels = walks * prod(shape[1:]) * scale**2
        if pixels > _PIXELS_IN_A_GRID or pixels * request.between > _PIXELS_IN_A_GIF:
            raise SettingError(
                f"{walks:,} walks of {request.between:,} frames are too large for a GIF; ask for fewer, or write a .npy"
            )
        output = Output(self._path, _KIND, self._overwrite)
        frames = torch.stack(list(images)).unflatten(0, (walks, -1)).unbind(1)
        output.write(gif_bytes([grid(frame, columns, scale) for frame in frames]))

    def _write_folder(self, count: int, images: Iterator[Tensor]) -> None:
        """Other files would pass for samples. `overwrite` admits earlier samples, and names that are written again."""
        path, digits = self._path, len(str(count - 1))

        def is_written_again(name: str) -> bool:
            return bool(re.fullmatch(rf"[0-9]{{{digits}}}\.png", name)) and int(name[:digits]) < count

        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            present = visible_names(path)
            if not (all(map(is_written_again, present)) or is_own_output(path.resolve(), _FOLDER_KIND)):
                raise RunError(f"{path} is not empty, and old files would mix with the new ones; choose a new folder")
            if present and not self._overwrite:
                raise RunError(
                    f"{path} is not empty; choose a new folder, or replace its files with --overwrite (overwrite=True)"
                )
            for name in present:
                (path / name).unlink()
            for index, image in enumerate(images):
                with (path / f"{index:0{digits}d}.png").open("xb") as file:
                    from_pixels(image.numpy()).save(file, "PNG")
            record_folder(path.resolve(), _FOLDER_KIND)
