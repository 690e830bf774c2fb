"""A run's metrics: one line of JSON for each step, and TensorBoard if it is asked for. It imports no torch."""

import json
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import RunError, SettingError
from ..utils.background import Background
from ..utils.files import writing
from ..utils.run_files import EVENTS, METRICS
from .curves import Columns, Curves

_ROWS_AT_ONCE = 4096


class Metrics:
    def __init__(self, folder: Path, tensorboard: bool, background: Background) -> None:
        if tensorboard and find_spec("tensorboard") is None:
            raise SettingError("tensorboard=True needs TensorBoard; install fastgman's extra 'tensorboard'")
        if tensorboard and str(folder) != str(folder).encode(errors="replace").decode():
            raise SettingError(f"TensorBoard takes only paths in UTF-8, and {str(folder)!r} is not")
        self._path, self._events = folder / METRICS, folder / EVENTS if tensorboard else None
        self._background, self.curves = background, Curves()
        self._writer: Any = None
        self._unwritten: list[Columns] = []  # kept until they are on the disk, which may be full for a while
        self._length, self._steps = 0, 0  # the bytes of the whole lines in the file, and the last step in it

    def rewind(self, steps: int) -> None:
        """Drop the lines after the checkpoint's step, which a killed run leaves and a resumed one writes again."""
        self.curves, self._length, self._steps = Curves(), 0, steps
        with writing(self._path), self._path.open("a+b") as file:
            file.seek(0)
            # Lines from earlier releases have fewer fields.
            for _, alike in groupby(self._rows_until(steps, file), lambda row: (row["step"] // _ROWS_AT_ONCE, *row)):
                rows = list(alike)
                self.curves.add({name: np.array([row[name] for row in rows]) for name in rows[0]})
            file.truncate(self._length)

    def open(self) -> None:
        if self._events:
            from torch.utils.tensorboard import SummaryWriter

            with writing(self._events):
                self._writer = SummaryWriter(self._events, purge_step=self._steps + 1)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with writing(self._path.parent / EVENTS):
                writer.close()

    def append(self, columns: Columns) -> None:
        """Add consecutive steps."""
        self._unwritten.append(columns)
        self.flush()

    def flush(self) -> None:
        """Write whatever an earlier failure has left."""
        while self._unwritten:
            lines = self._background.compute(encoded, self._unwritten[0])
            with writing(self._path):
                with self._path.open("ab") as file:
                    file.truncate(min(self._length, file.tell()))  # a write that failed may have left half a line
                    file.write(lines)
                self._length = self._path.stat().st_size
            columns = self._unwritten.pop(0)
            self._steps = int(columns["step"][-1])
            self.curves.add(columns)
            if self._writer:
                self._add_events(columns)

    def _add_events(self, columns: Columns) -> None:
        """The means of these steps, since an event costs more than a step."""
        with writing(self._path.parent / EVENTS):
            for name in columns.keys() - {"step"}:
                for index, value in enumerate(columns[name].mean(0).reshape(-1).tolist()):
                    self._writer.add_scalar(f"{name}/{index}" if columns[name].ndim > 1 else name, value, self._steps)
            self._writer.flush()

    def _rows_until(self, steps: int, file: BinaryIO) -> Iterator[dict[str, Any]]:
        """It moves `_length` past each row that it yields."""
        end = 0
        for line in file:
            end += len(line)
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if not isinstance(row, dict) or not {"step", "aggregate", "values"} <= row.keys():
                raise RunError(f"{self._path} holds lines that fastgman did not write; move it away")
            if row["step"] > steps or not line.endswith(b"\n"):
                return
            self._length = end
            yield row


def encoded(columns: Columns) -> bytes:
    """A line of JSON for each step."""
    lists = [(steps if name == "step" else steps.astype(float).round(8)).tolist() for name, steps in columns.items()]
    rows = (dict(zip(columns, fields, strict=True)) for fields in zip(*lists, strict=True))
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows).encode()
