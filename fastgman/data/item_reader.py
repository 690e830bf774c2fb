"""Images that come one at a time: a first pass looks them over, and a second brings them to one shape."""

import os
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import UnidentifiedImageError
from tqdm import tqdm

from ..errors import DataError
from .contents import Item, Items
from .decoding import opened
from .messages import listed
from .rasters import Raster, as_raster, pixels_of
from .value_ranges import BYTES, DIM, Span, extremes_of, number_type, ranges_of

Result = TypeVar("Result")

_IN_FLIGHT, _IN_A_TASK, _MOST_THREADS = 128, 8, 16
# Opening an image of up to this many pixels costs as much as decoding it. So it is decoded once and kept, and on no
# other thread, since threads would only wait for the GIL.
_SMALL = 96 * 96
_MOST_KEPT_BYTES = 2**29
_SLOW_SECONDS = 1e-3  # for each small image: the disk is cold or remote, and threads can wait for it together
_NAMED_SKIPS = 10


class _Facts(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    is_array: bool
    extremes: Span | None  # None if they cannot change the range
    raster: Raster | None  # if the image is kept


class ItemReader:
    """Making one is the first pass, which finds the `shapes` of the good images and the `ranges` of the set."""

    def __init__(
        self, items: Items, count: int | None, given_range: Span | None, skip_bad: bool, progress: bool
    ) -> None:
        self._items, self._skip_bad, self._progress = items, skip_bad, progress
        self._clips = given_range is not None
        self._room, self._uses_threads, self._any_bright = _MOST_KEPT_BYTES, False, False
        self.bad: dict[int, str] = {}  # each skipped item's place, and its name with the reason
        self.shapes: list[tuple[int, ...]] = []
        self._kept: list[Raster | None] = []
        extremes: dict[str, Span] = {}
        array_types = {}
        for facts in self._each(self._facts_of, self._wanted(), "checking", count):
            self.shapes.append(facts.shape)
            self._kept.append(facts.raster)
            if facts.extremes is not None:
                family = number_type(facts.dtype)
                both = (*facts.extremes, *extremes.get(family, ()))
                extremes[family] = min(both), max(both)
            if facts.is_array:
                array_types[facts.dtype.kind.replace("i", "u")] = facts.dtype
        if not self.shapes:
            raise DataError(f"it holds no images that can be read{': ' * bool(self.bad)}{self._skips()}")
        if len(array_types) > 1 and given_range is None:
            types = " and ".join(sorted(map(str, array_types.values())))
            raise DataError(f"its items mix {types}, whose ranges differ; give them all one type")
        self.ranges = ranges_of(extremes, given_range)

    def read_into(self, out: np.ndarray) -> None:
        """Fill uint8 [len(shapes), C, H, W]."""

        def pixels(item: Item | Raster) -> np.ndarray:
            if isinstance(item, Raster):
                return pixels_of(item, self.ranges[number_type(item.values.dtype)], out.shape[1:])
            with opened(item) as header:
                return pixels_of(header.decode(), self.ranges[number_type(header.dtype)], out.shape[1:])

        all_kept = all(raster is not None for raster in self._kept)
        items = ((index, f"image {index}", raster) for index, raster in enumerate(self._kept))
        count = 0
        for count, image in enumerate(self._each(pixels, items if all_kept else self._again(), "reading", len(out)), 1):
            out[min(count, len(out)) - 1] = image
        if count != len(out):
            raise DataError(f"it gave {len(out):,} items the first time and {count:,} the second")
        if self.bad:
            warnings.warn(f"skipped {len(self.bad):,} bad images: {self._skips()}", stacklevel=2)

    def _facts_of(self, item: Item) -> _Facts:
        with opened(item) as header:
            is_bytes = number_type(header.dtype) == "uint8"
            is_small = header.shape[1] * header.shape[2] <= _SMALL
            if not is_small:
                self._uses_threads = True
            keeps = is_small and self._room > 0
            measures = not (is_bytes and self._any_bright)  # one bright 8-bit image settles the range of all
            # With skip_bad every fault must show now, so that a bad image has no say in the set's shape.
            raster = as_raster(header.decode()) if keeps or measures or self._skip_bad else None
        extremes = None
        if raster is not None and measures:
            if (extremes := extremes_of(raster.values, self._clips)) is None:
                raise DataError("it holds NaN or infinity")
            if is_bytes and raster.alpha is not None and raster.alpha.min() == 0:
                extremes = BYTES  # a dark shape on a clear ground is neither a mask nor dim
            if is_bytes and extremes[1] >= 255 * DIM:
                self._any_bright = True
        if raster is not None and keeps:
            self._room -= raster.values.nbytes
        return _Facts(header.shape, header.dtype, isinstance(item, np.ndarray), extremes, raster if keeps else None)

    def _wanted(self) -> Generator[tuple[int, str, Any], None, None]:
        """Each item that is not known to be bad, after its place and its name."""
        source = iter(self._items)
        with closing(source) if isinstance(source, Generator) else nullcontext():
            yield from ((place, name, item) for place, (name, item) in enumerate(source) if place not in self.bad)

    def _again(self) -> Generator[tuple[int, str, Any], None, None]:
        """As `_wanted`, with the kept images in place of their items."""
        kept = iter(self._kept)
        with closing(self._wanted()) as wanted:
            yield from ((place, name, next(kept, None) or item) for place, name, item in wanted)

    def _each(
        self,
        work: Callable[[Any], Result],
        items: Generator[tuple[int, str, Any], None, None],
        label: str,
        total: int | None,
    ) -> Iterator[Result]:
        """The results in order. Large or slow images go to a pool of threads, since decoders release the GIL."""

        def attempt(item: Any) -> Result | Exception:
            try:
                return item if isinstance(item, Exception) else work(item)
            except Exception as error:  # decoders raise errors of many types
                return error

        with (
            ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool,
            tqdm(desc=label, total=total, unit="image", delay=1, leave=False, disable=not self._progress) as bar,
            closing(items),
        ):
            done, start = 0, time.perf_counter()
            # The first chunk is short, because it runs before anything is known of the images' size.
            while chunk := list(islice(items, _IN_FLIGHT if self.shapes else 1)):
                places, names, batch = zip(*chunk, strict=True)
                tasks = (batch[first : first + _IN_A_TASK] for first in range(0, len(batch), _IN_A_TASK))
                each = pool.map if self._uses_threads else map
                results: Iterable[Any] = chain.from_iterable(each(lambda task: list(map(attempt, task)), tasks))
                for place, name, result in zip(places, names, results, strict=True):
                    if isinstance(result, Exception):
                        self._reject(place, name, result)
                    else:
                        yield result
                bar.update(len(chunk))
                done += len(chunk)
                self._uses_threads |= done > _IN_FLIGHT and time.perf_counter() - start > done * _SLOW_SECONDS

    def _reject(self, place: int, name: str, error: Exception) -> None:
        why = repr(error) if isinstance(error, KeyError) else str(error) or type(error).__name__
        if isinstance(error, UnidentifiedImageError):
            why = "it is damaged, or in no format that Pillow knows"
        if not self._skip_bad:
            raise DataError(f"{name}: {why}. To leave bad images out, use skip_bad (--skip-bad)") from error
        self.bad[place] = f"{name} ({why})"

    def _skips(self) -> str:
        return listed(self.bad.values(), _NAMED_SKIPS)
