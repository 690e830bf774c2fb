"""The report's curves: one line for each variant, with its spread over seeds."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import ceil
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..runs.charts import Line
from ..runs.evaluations import Scores
from ..utils.run_files import METRICS

_MOST_POINTS = 200
SPAN, SPANS_IN_A_WINDOW = 50, 10  # the paper's measure of steadiness


def span_means(series: np.ndarray, span: int) -> np.ndarray:
    """[..., steps] -> [..., steps // span]."""
    count = series.shape[-1] // span
    return series[..., : count * span].reshape(*series.shape[:-1], count, span).mean(-1)


def over_seeds(x: np.ndarray, series: np.ndarray) -> Line:
    """The mean of [seeds, points], between the least and the greatest."""
    return Line(x, series.mean(0), series.min(0), series.max(0))


def steadiness(aggregates: np.ndarray) -> Line | None:
    """F [seeds, steps] -> the deviation of its last 10 means over 50 steps, as a geometric mean over the seeds."""
    means = span_means(aggregates, SPAN)
    if means.shape[1] < SPANS_IN_A_WINDOW:
        return None
    deviations = sliding_window_view(means, SPANS_IN_A_WINDOW, axis=1).std(-1).clip(1e-30)
    return Line(SPAN * np.arange(SPANS_IN_A_WINDOW, means.shape[1] + 1), np.exp(np.log(deviations).mean(0)))


def training_lines(paths: Mapping[str, Sequence[Path]]) -> tuple[dict[str, Line], ...]:
    """F, λ and the steadiness of F, for each variant that has them, from the metrics in its runs' folders."""
    aggregates, lams, steady = {}, {}, {}
    for name, folders in paths.items():
        logs = [_aggregates_and_lams(folder) for folder in folders]
        steps = min(map(len, logs), default=0)
        if not steps:
            continue
        aggregate, lam = np.array([log[:steps] for log in logs]).transpose(2, 0, 1)
        span = ceil(steps / _MOST_POINTS)
        x = span * np.arange(1, steps // span + 1)
        aggregates[name] = over_seeds(x, span_means(aggregate, span))
        if lam.any():
            lams[name] = over_seeds(x, span_means(lam, span))
        if line := steadiness(aggregate):
            steady[name] = line
    return aggregates, lams, steady


def _aggregates_and_lams(folder: Path) -> list[tuple[float, float]]:
    found = []
    with (folder / METRICS).open("rb") as file:
        for line in file:
            with suppress(ValueError):  # A crash can leave a torn line, which a resumed run also passes over.
                row = json.loads(line)
                found.append((row["aggregate"], row["lam"]))
    return found


def quality_lines(evaluations: Mapping[str, Sequence[Sequence[Scores]]], axis: str, score: str) -> dict[str, Line]:
    """From each variant's seeds' evaluations, at the steps that all those seeds have. `axis` is "step" or "seconds"."""
    lines = {}
    for name, seeds in evaluations.items():
        by_step = [{row["step"]: row for row in rows if score in row} for rows in seeds]
        if steps := sorted(set.intersection(*map(set, by_step))):
            x = np.array([[rows[step][axis] for step in steps] for rows in by_step])
            y = np.array([[rows[step][score] for step in steps] for rows in by_step])
            lines[name] = over_seeds(x.mean(0), y)
    return lines
