"""The curves of one run: its stats as means over equal spans of steps, and its scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .charts import Line, Panel, draw

Columns = dict[str, np.ndarray]  # "step" and the fields of Stats, each [steps] or [steps, N]

_MOST_POINTS = 500
_TITLES = {
    "aggregate": "F, the generator's loss",
    "signal": "signal (0 when saturated)",
    "lam": "λ",
    "values": "each discriminator's value",
    "weights": "weight in F",
    "accuracy": "accuracy",
    "real_logits": "mean logit of real images",
    "fake_logits": "mean logit of fakes",
    "penalties": "penalty",
}
_ONLY_IF_USED = ("lam", "penalties")  # they are 0 throughout otherwise
_SHARES = ("precision", "recall", "label_agreement")  # scores from 0 to 1


class Curves:
    """Its memory does not grow: when the points run out, each two become one."""

    def __init__(self) -> None:
        self._span = 1
        self._sums: dict[str, np.ndarray] = {}  # [points, 2 + N]: of 1, the step, and the field's numbers

    def add(self, columns: Columns) -> None:
        steps = columns["step"]
        while steps[-1] > self._span * _MOST_POINTS:
            self._span *= 2
            for sums in self._sums.values():
                sums[: _MOST_POINTS // 2] = sums[::2] + sums[1::2]
                sums[_MOST_POINTS // 2 :] = 0
        points, starts = np.unique((steps - 1) // self._span, return_index=True)
        for name in columns.keys() & _TITLES:
            table = np.column_stack([np.ones(len(steps)), steps, columns[name]])
            sums = self._sums.setdefault(name, np.zeros((_MOST_POINTS, table.shape[1])))
            sums[points] += np.add.reduceat(table, starts)

    def panels(self) -> list[Panel]:
        panels, x_label = [], "step" if self._span == 1 else f"step (means of {self._span})"
        for name in filter(self._sums.__contains__, _TITLES):
            sums = self._sums[name][self._sums[name][:, 0] > 0]
            steps, *means = (sums[:, 1:] / sums[:, :1]).T
            if name not in _ONLY_IF_USED or np.any(means):
                # A discriminator has one colour throughout, so one legend is enough.
                lines = {str(index) if len(means) > 1 else "": Line(steps, y) for index, y in enumerate(means)}
                panels.append(Panel(lines, _TITLES[name], x_label, legend=name == "values"))
            if len(steps) == 1 and name == "aggregate":  # One step makes no curves, and each panel takes time.
                break
        return panels


def score_panels(rows: Sequence[dict[str, Any]], distance: str) -> list[Panel]:
    """From the scores of one evaluator."""

    def line(name: str) -> Line:
        points = sorted((row["step"], row[name]) for row in rows if name in row)
        return Line(*np.array(points, float).T)

    shares = {name.replace("_", " "): line(name) for name in _SHARES if name in rows[-1]}
    distances = line(distance)
    log = bool(distances.y.max() > 100 * distances.y.min() > 0)
    first = Panel({"": distances}, f"{distance.replace('_', ' ')} (lower is better)", "step", log=log)
    return [first, Panel(shares, "scores (higher is better)", "step")] if shares else [first]


def picture_of(panels: Sequence[Panel]) -> bytes:
    return draw(panels, columns=min(3, len(panels)), dpi=90)
