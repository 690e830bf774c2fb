"""A run's metrics: one line of JSON for each step, a plot of them, and TensorBoard if it is asked for."""

import json
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import SettingError
from ..method.stats import Stats
from ..utils.files import replacing, writing
from ..utils.run_files import CURVES, METRICS

_PLOTTED = {
    "aggregate": "F",
    "lam": "λ",
    "values": "each discriminator's value",
    "weights": "each discriminator's weight",
}
_MOST_POINTS, _MOST_LABELS = 1000, 10

Row = dict[str, Any]


class Metrics:
    def __init__(self, folder: Path, tensorboard: bool) -> None:
        if tensorboard and find_spec("tensorboard") is None:
            raise SettingError("tensorboard=True needs TensorBoard; install fastgman's extra 'tensorboard'")
        self._folder, self._tensorboard = folder, tensorboard
        self._writer: Any = None
        self._points: list[np.ndarray] = []  # for the plot: sums of [1, step, F, λ, values, weights] over `_span` steps
        self._span, self._length = 1, 0

    def rewind(self, steps: int) -> None:
        """Drop the lines after the checkpoint's step, which a killed run leaves and a resumed one writes again."""
        path, kept = self._folder / METRICS, 0
        self._points, self._span = [], 1
        with writing(path), path.open("a+b") as file:
            file.seek(0)
            end = 0
            for line in file:
                end += len(line)
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                if row["step"] > steps or not line.endswith(b"\n"):
                    break
                kept = end
                self._add_point(row)
            file.truncate(kept)
        self._length = kept
        if self._tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(self._folder / "tensorboard", purge_step=steps + 1)

    def append(self, first_step: int, stats: Stats) -> None:
        """Add the stats of consecutive steps, stacked along a first axis."""
        path, rows = self._folder / METRICS, list(_rows(first_step, stats))
        with writing(path):
            with path.open("ab") as file:
                file.truncate(min(self._length, file.tell()))  # a write that failed may have left half a line
                file.writelines(json.dumps(row, separators=(",", ":")).encode() + b"\n" for row in rows)
            self._length = path.stat().st_size
        for row in rows:
            self._add_point(row)
        if self._writer is not None and rows:  # the means of these steps, since an event costs more than a step
            for name, steps in stats._asdict().items():
                for index, value in enumerate(steps.mean(0).reshape(-1).tolist()):
                    self._writer.add_scalar(f"{name}/{index}" if steps.dim() > 1 else name, value, rows[-1]["step"])
            self._writer.flush()

    def plot(self) -> None:
        if not self._points:
            return
        from matplotlib.figure import Figure  # it takes half a second, which the first step need not wait for

        sums = np.stack(self._points)
        steps, aggregate, lam, each = np.split(sums[:, 1:] / sums[:, :1], [1, 2, 3], axis=1)
        figure = Figure(figsize=(10, 6.5))
        curves = (aggregate, lam, *np.split(each, 2, axis=1))
        for axes, title, curve in zip(figure.subplots(2, 2, sharex=True).flat, _PLOTTED.values(), curves, strict=True):
            lines = axes.plot(steps, curve, linewidth=0.8)
            axes.set_title(title)
        if len(lines) <= _MOST_LABELS:
            axes.legend(lines, map(str, range(len(lines))), ncols=5, fontsize="small")
        figure.supxlabel("step" if self._span == 1 else f"step (means of {self._span})")
        with replacing(self._folder / CURVES) as file:
            figure.savefig(file, format="png")

    def _add_point(self, row: Row) -> None:
        point = np.array([1, row["step"], row["aggregate"], row["lam"], *row["values"], *row["weights"]])
        if self._points and self._points[-1][0] < self._span:
            self._points[-1] += point
            return
        if len(self._points) == _MOST_POINTS:
            pairs = zip(self._points[::2], self._points[1::2], strict=True)
            self._points, self._span = [first + second for first, second in pairs], 2 * self._span
        self._points.append(point)


def _rows(first_step: int, stats: Stats) -> Iterator[Row]:
    columns = [steps.double().round(decimals=8).tolist() for steps in stats]
    for step, fields in enumerate(zip(*columns, strict=True), first_step):
        yield {"step": step, **dict(zip(Stats._fields, fields, strict=True))}
