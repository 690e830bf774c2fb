"""A sweep's report: one HTML file that needs nothing beside it."""

import io
import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from math import floor, inf, isfinite, log10
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..runs.charts import Line, chart
from ..utils.run_files import PICTURE, SCORES
from .curves import SPAN, SPANS_IN_A_WINDOW, quality_lines, training_lines
from .gmam import has_gmam
from .results import Result, distance_of
from .table import LEGEND, Comparison

MOST_VARIANTS = 20  # in the GMAM table, whose cost grows with their square, and in the charts
_MOST_GRIDS, _LARGEST_GRID = 40, (800, 800)
_LONGEST_LEGEND_NAME, _LAST_DRAWN_LETTER = 70, "\u04ff"  # Latin, Greek and Cyrillic end there.

Groups = Mapping[str, Sequence[Result]]


def render_report(title: str, results: Sequence[Result], gmam: Comparison | str | None, side_by_side: bool) -> bytes:
    """`gmam` is the table, or why it is left out."""
    from jinja2 import Environment, PackageLoader

    everyone: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        everyone[result.variant].append(result)
    finished = {name: [result for result in group if not result.failure] for name, group in everyone.items()}
    finished = dict(sorted(finished.items(), key=lambda item: (not item[1], _mean_distance(item[1]))))
    shown = {name: group for name, group in list(finished.items())[:MOST_VARIANTS] if group}

    environment = Environment(loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    environment.filters["base64"] = lambda png: b64encode(png).decode()
    page = environment.get_template("report.html.jinja").render(
        title=title,
        scores_file=SCORES,
        summary=_summary(everyone, finished),
        failures=[[result.variant, result.config.seed, result.failure] for result in results if result.failure],
        scorers={result.evaluations[-1]["scorer"] for result in results if result.evaluations},
        side_by_side=side_by_side,
        gmam=gmam,
        legend=LEGEND,
        unjudged=[name for name, group in finished.items() if group and not has_gmam(group[0].config)],
        most=MOST_VARIANTS,
        left_out=sum(map(bool, finished.values())) - len(shown),
        steady_steps=SPAN * SPANS_IN_A_WINDOW,
        charts=list(_charts(shown)),
        grids=list(_grids(shown)),
    )
    return page.encode(errors="backslashreplace")


def _mean_distance(group: Sequence[Result]) -> float:
    distances = [distance_of(result.evaluations[-1]) if result.evaluations else inf for result in group]
    return sum(distances) / len(distances) if distances else inf


def _summary(everyone: Groups, finished: Groups) -> list[list[Any]]:
    """A header, and for each variant its seeds, its last scores, its cost and the settings in which it differs."""
    configs = {name: asdict(group[0].config) | {"seed": None} for name, group in everyone.items()}
    first = next(iter(configs.values()))
    settings = [key for key in first if any(config[key] != first[key] for config in configs.values())]
    scores = list(dict.fromkeys(key for group in finished.values() for result in group for key in result.scores))
    rows: list[list[Any]] = [["variant", "seeds", "failed", "steps", "images a step", "seconds", *scores, *settings]]
    for name, group in finished.items():
        row = [name, len(everyone[name]), len(everyone[name]) - len(group), f"{group[0].steps:,}" if group else ""]
        row += [f"{everyone[name][0].images_per_step:,}", _over_seeds([result.seconds for result in group])]
        row += [_over_seeds([result.scores.get(key) for result in group]) for key in scores]
        rows.append(row + [configs[name][key] for key in settings])
    return rows


def _over_seeds(values: Sequence[Any]) -> str:
    """Mean ± sample deviation, or nothing unless every seed has a number."""
    if not values or not all(isinstance(value, int | float) for value in values):
        return ""
    mean = float(np.mean(values))
    if len(set(values)) == 1 or not isfinite(mean):
        rounded = f"{float(f'{mean:.4g}'):g}"  # The second format writes 12350 where the first has 1.235e+04.
        return f"{rounded} ± 0" if len(values) > 1 and isfinite(mean) else rounded
    deviation = np.std(values, ddof=1)
    decimals = max(1 - floor(log10(deviation)), 0)  # Both end at the deviation's second digit.
    return f"{mean:.{decimals}f} ± {deviation:.{decimals}f}"


def _charts(groups: Groups) -> Iterator[tuple[str, bytes]]:
    """Captions and PNGs. The groups are in the order of the table of variants."""
    groups = {_in_a_legend(number, name): group for number, (name, group) in enumerate(groups.items(), 1)}
    names = list(groups)
    evaluations = {name: [result.evaluations for result in group] for name, group in groups.items()}
    distance = next((key for group in groups.values() for key in group[0].scores), "")
    for axis, label in (("step", "step"), ("seconds", "seconds of training")):
        if lines := quality_lines(evaluations, axis, distance):
            values = np.concatenate([line.y for line in lines.values()])
            log = bool(values.max() > 10 * values.min() > 0)
            yield f"Quality against {label}: lower is better", chart(lines, names, label, distance, log=log)

    aggregates, lams, steady = training_lines({name: [each.path for each in group] for name, group in groups.items()})
    by_objective: dict[str, dict[str, Line]] = defaultdict(dict)  # Each has its own scale.
    for name, line in aggregates.items():
        by_objective[groups[name][0].config.objective][name] = line
    for objective, lines in by_objective.items():
        yield f"The generator's loss F, under the objective {objective}", chart(lines, names, "step", "F")
    if steady:
        window = f"the deviation of F's last {SPANS_IN_A_WINDOW} means over {SPAN} steps"
        png = chart(steady, names, "step", "deviation of F", log=True)
        yield f"Steady state: {window}, as a geometric mean over seeds", png
    if lams:
        yield "λ over time, where it is not 0", chart(lams, names, "step", "λ")


def _in_a_legend(number: int, name: str) -> str:
    """A long name would crowd the chart, and its font lacks most scripts. The table has every name by its number."""
    if len(name) > _LONGEST_LEGEND_NAME or max(name, default="") > _LAST_DRAWN_LETTER:
        return f"variant {number}"
    return f"{number}. " + re.sub(", ?", ", ", name)  # The legend wraps at spaces.


def _grids(groups: Groups) -> Iterator[tuple[str, bytes]]:
    """Captions and PNGs, for as many seeds of each variant as there is room for."""
    for name, group in groups.items():
        for result in group[: _MOST_GRIDS // len(groups)]:
            if (result.path / PICTURE).exists():  # A run on other data than images has none.
                yield f"{name}, seed {result.config.seed}", _shrunk(result.path / PICTURE)


def _shrunk(path: Path) -> bytes:
    png = io.BytesIO()
    with Image.open(path) as picture:
        picture.thumbnail(_LARGEST_GRID)
        picture.save(png, "PNG")
    return png.getvalue()
