"""The report's curves: one line for each variant, with its spread over seeds."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..runs.charts import Line
from ..runs.run import Run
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


def training_lines(
    paths: Mapping[str, Sequence[Path]], runs: Mapping[str, Sequence[Run]]
) -> tuple[dict[str, Line], ...]:
    """F, λ and the steadiness of F, for each variant that has them, from the metrics in its runs' folders."""
    aggregates, lams, steady = {}, {}, {}
    for name, group in runs.items():
        logs = [
            [(row["aggregate"], row["lam"]) for row in map(json.loads, (path / METRICS).read_bytes().splitlines())]
            for path in paths[name]
        ]
        if not (steps := min(map(len, logs))):
            continue
        aggregate, lam = np.array([log[:steps] for log in logs]).transpose(2, 0, 1)
        span = -(-steps // _MOST_POINTS)
        x = span * np.arange(1, steps // span + 1)
        aggregates[name] = over_seeds(x, span_means(aggregate, span))
        if group[0].config.has_lam:
            lams[name] = over_seeds(x, span_means(lam, span))
        if line := steadiness(aggregate):
            steady[name] = line
    return aggregates, lams, steady
