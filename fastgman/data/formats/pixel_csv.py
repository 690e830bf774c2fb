"""Tables with a square grey image in each row, as on Kaggle: a column for each pixel, or one for all of them."""

import csv
import gzip
import re
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from io import TextIOWrapper
from itertools import chain, islice
from math import isqrt
from operator import itemgetter
from typing import BinaryIO, NamedTuple

import numpy as np

from ...errors import DataError
from ..contents import Contents, Opener, RawLabels, no_images
from ..limits import check_fits_memory
from ..messages import listed
from ..splits import is_held_out

Row = tuple[int, list[str]]  # the number of its line, and its cells

_LEAST_PIXELS = 8 * 8
_ROWS_LOOKED_AT, _ROWS_AT_ONCE = 50, 256
_DELIMITERS = ",;\t|"
_LABEL_COLUMNS = ("label", "labels", "class", "emotion", "target", "y")
_SPLIT_COLUMNS = ("usage", "split")
_NO_LABEL = re.compile(r"|unnamed.*|index|.*id|.*name|usage|split")
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
_MISSING = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null")  # as R, spreadsheets, NumPy and SQL write it
_BRACKETS = str.maketrans("[],", "   ")
_FORMS = "a column for each pixel of a square grey image, or one column with all of them between spaces"


class _Layout(NamedTuple):
    first_line: int  # of the images
    width: int  # how many cells a row has
    pixels: list[int]  # their columns, in order; one if it holds them all
    others: dict[str, int]  # the other columns, by their names in lower case


def read(name: str, opener: Opener) -> Contents:
    layout = _layout(partial(_rows, name, opener))
    if isinstance(layout, str):
        return no_images(layout)
    split = next((layout.others[key] for key in _SPLIT_COLUMNS if key in layout.others), None)

    def wanted() -> Iterator[Row]:
        for line, cells in _rows(name, opener):
            if line < layout.first_line:
                continue
            if len(cells) < layout.width or any(cell.strip() for cell in cells[layout.width :]):
                raise DataError(f"line {line:,} has {len(cells):,} cells, and the table has {layout.width:,} columns")
            if split is None or not is_held_out(cells[split]):
                yield line, cells

    def labels() -> RawLabels | None:
        if (column := _label_column(layout.others)) is None:
            return None
        values = [_label(cells[column]) for _, cells in wanted()]
        is_index = len(values) > _ROWS_LOOKED_AT and values == list(range(len(values)))  # as pandas writes one
        return None if is_index else RawLabels(values)

    with opener() as file, _lines(name, file) as lines:  # an upper bound, which is enough to compare sets
        count = sum(1 for _ in lines) - layout.first_line + 1
    return Contents(lambda: _images(wanted(), layout.pixels, count), labels, count)


def _lines(name: str, file: BinaryIO) -> TextIOWrapper:
    unpacked = gzip.GzipFile(fileobj=file) if name.lower().endswith(".gz") else file
    return TextIOWrapper(unpacked, "utf-8-sig", "backslashreplace", newline="")


def _rows(name: str, opener: Opener) -> Generator[Row, None, None]:
    """Those that are not empty."""
    with opener() as file, _lines(name, file) as lines:
        first = list(islice(lines, _ROWS_LOOKED_AT))
        unquoted = re.sub(r'"[^"]*"', "", "".join(first))
        reader = csv.reader(chain(first, lines), delimiter=max(_DELIMITERS, key=unquoted.count), skipinitialspace=True)
        yield from ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))


def _layout(all_rows: Callable[[], Generator[Row, None, None]]) -> _Layout | str:
    """From the first rows, which may begin with a title. A string says why they are no table of pixels."""
    with closing(all_rows()) as first_rows:
        rows = list(islice(first_rows, _ROWS_LOOKED_AT))
    if any("\0" in cell for _, cells in rows[:1] for cell in cells):
        raise DataError("it is not UTF-8 text; save it as CSV in UTF-8")
    for place, (line, cells) in enumerate(rows):
        if _filled(cells) >= _LEAST_PIXELS:
            return _layout_of_columns(line, _trimmed(cells), all_rows())
        for column, cell in enumerate(cells):
            values = cell.translate(_BRACKETS).split()
            if len(values) >= _LEAST_PIXELS and all(map(_NUMBER.fullmatch, values)):
                return _layout_of_one_column(column, line, _trimmed(cells), rows[:place])
    return f"it is no table of images, which has {_FORMS}"


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that spreadsheets add at the end."""
    return cells[: max(column for column, cell in enumerate(cells) if cell.strip()) + 1]


def _layout_of_one_column(pixels: int, line: int, first: list[str], above: list[Row]) -> _Layout:
    if not above:
        return _Layout(line, len(first), [pixels], {"label": 1 - pixels} if len(first) == 2 else {})
    line, header = max(above, key=lambda row: _filled(row[1]))  # a title has fewer cells
    others = {name.strip().lower(): column for column, name in enumerate(_trimmed(header)) if column != pixels}
    return _Layout(line + 1, max(len(first), len(_trimmed(header))), [pixels], others)


def _layout_of_columns(line: int, first: list[str], rows: Iterator[Row]) -> _Layout | str:
    width, names = len(first), [cell.strip().lower() for cell in first]
    # pandas numbers columns that have no names. An index or a label may stand at either end.
    inner = names[3:-3]
    counts_up = any(inner == [str(start + index) for index in range(len(inner))] for start in range(5))
    if counts_up or sum(not _NUMBER.fullmatch(name) for name in names) > width / 2:
        # The pixels' names differ only in their numbers: pixel0, pixel1 and so on, or 1x1, 1x2.
        patterns = [re.sub(r"\d+", "#", name) for name in names]
        pattern, _ = Counter(patterns).most_common(1)[0]
        pixels = [column for column in range(width) if patterns[column] == pattern]
        pixels.sort(key=lambda column: list(map(int, re.findall(r"\d+", names[column]))))
        others, line = {name: column for column, name in enumerate(names) if patterns[column] != pattern}, line + 1
    else:
        pixels, others = list(range(width)), {}
    if _is_square(len(pixels) - 1) and not others.keys() - {""}:
        body = (cells for number, cells in rows if number >= line and len(cells) >= width)
        others = {"label": pixels.pop(_label_end(body, pixels))}
    if not _is_square(len(pixels)) or len(pixels) < _LEAST_PIXELS:
        why = f"it has {len(pixels):,} columns like pixels, and must have {_FORMS}; save other images as a .npy file"
        if "pix" in names[pixels[0]]:
            raise DataError(why)
        return why
    return _Layout(line, width, pixels, others)


def _is_square(count: int) -> bool:
    return isqrt(count) ** 2 == count


def _label_end(rows: Iterator[list[str]], columns: list[int]) -> int:
    """0 or -1, for the unnamed column that is the label. The other is a corner of the images."""
    pick = itemgetter(*columns[:3], *columns[:-4:-1])
    cells = np.array([pick(row) for row in rows], str).reshape(-1, 2, 3)  # [n, both ends, three columns inwards]
    for is_label in (_breaks_from_pixels, _varies):
        first, last = is_label(cells[:, 0]), is_label(cells[:, 1])
        if first != last:
            return 0 if first else -1
    raise DataError("its first or its last column is not a pixel; add a header in which that one is named 'label'")


def _breaks_from_pixels(cells: np.ndarray) -> bool:
    """Whether the first of three columns is far less like the second than the third is."""
    try:
        outer, inner = np.abs(np.diff(cells.astype(float))).sum(axis=0)
    except ValueError:  # the names of classes
        return True
    return bool(outer > 4 * inner)


def _varies(cells: np.ndarray) -> bool:
    """A corner is mostly background."""
    return max(Counter(cells[:, 0]).values(), default=0) < 0.9 * len(cells)


def _label_column(others: dict[str, int]) -> int | None:
    named = [key for key in _LABEL_COLUMNS if key in others][:1]
    keys = named or [key for key in others if not _NO_LABEL.fullmatch(key)]
    if len(keys) > 1:
        raise DataError(f"which of its columns ({listed(keys)}) is the label is not clear; name it 'label'")
    return others[keys[0]] if keys else None


def _label(cell: str) -> float | str | None:
    if _NUMBER.fullmatch(cell):
        return float(cell.replace(",", "."))
    return None if cell.strip() in _MISSING else cell.strip()


def _images(rows: Iterator[Row], columns: list[int], count: int) -> np.ndarray:
    """[n, 1, S, S]."""
    pick, pixels = itemgetter(*columns), len(columns)
    blocks: list[np.ndarray] = []
    text_of: Callable[[list[str]], str] = (
        (lambda cells: " ".join(pick(cells))) if pixels > 1 else (lambda cells: pick(cells).translate(_BRACKETS))
    )
    while chunk := [(line, text_of(cells)) for line, cells in islice(rows, _ROWS_AT_ONCE)]:
        if not blocks:
            pixels = pixels if pixels > 1 else len(chunk[0][1].split())
            check_fits_memory(8 * count * pixels, "its numbers")  # the blocks, and their copy
            if pixels < _LEAST_PIXELS or not _is_square(pixels):
                raise DataError(f"line {chunk[0][0]:,} has {pixels:,} pixels, which make no square image")
        blocks.append(_numbers(chunk, pixels))
    if not blocks:
        raise DataError("it has no rows of training images")
    return np.concatenate(blocks).reshape(-1, 1, isqrt(pixels), isqrt(pixels))


def _numbers(chunk: list[tuple[int, str]], pixels: int) -> np.ndarray:
    """[rows, pixels], in the smallest type that holds them."""
    texts = [text for _, text in chunk]
    for dtype in (np.uint8, np.uint16, np.float32):
        # Before 2.3, NumPy only warns as it reads 0.5 as the integer 0, and 300 as the byte 44.
        with suppress(ValueError), warnings.catch_warnings(action="error", category=DeprecationWarning):
            block = np.loadtxt(texts, dtype, comments=None, ndmin=2)
            if block.shape == (len(chunk), pixels):
                return block
    for line, text in chunk:
        values = text.split()
        if wrong := [value for value in values if "," in value or not _NUMBER.fullmatch(value)]:
            raise DataError(f"line {line:,} has the pixel {wrong[0]!r}, which is not a plain number such as 12 or 0.5")
        if len(values) != pixels:
            raise DataError(f"line {line:,} has {len(values):,} pixels, and not {pixels:,}")
    raise DataError(f"the pixels from line {chunk[0][0]:,} on are not all plain numbers")
