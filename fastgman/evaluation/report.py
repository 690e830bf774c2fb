"""A sweep's report: one HTML file that needs nothing beside it."""

from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from statistics import fmean

import numpy as np

from ..runs.charts import Line, chart
from ..runs.evaluations import Scores, distance_in, read_evaluations
from ..runs.run import Run
from ..utils.files import replacing
from ..utils.run_files import EVALUATIONS, PICTURE
from .curves import SPAN, SPANS_IN_A_WINDOW, over_seeds, training_lines
from .table import LEGEND, Comparison


def write_report(
    folder: Path,
    paths: Mapping[str, Sequence[Path]],
    runs: Mapping[str, Sequence[Run]],
    table: Comparison | None,
    diverged: Mapping[Path, str],
    side_by_side: bool,
) -> Path:
    """`paths` has each variant's finished runs, and `runs` has them loaded, for the variants that have any."""
    from jinja2 import Environment, PackageLoader

    scores = {name: [_comparable(read_evaluations(path / EVALUATIONS)) for path in paths[name]] for name in runs}
    scores = {name: each for name, each in scores.items() if all(each)}
    grids = [(path.relative_to(folder).as_posix(), (path / PICTURE).read_bytes()) for n in runs for path in paths[n]]
    environment = Environment(loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    environment.filters["base64"] = lambda png: b64encode(png).decode()
    page = environment.get_template("report.html.jinja").render(
        title=folder.name,
        diverged=[[path.relative_to(folder).as_posix(), why] for path, why in diverged.items()],
        summary=runs and _summary(runs, scores),
        gmam=table,
        legend=LEGEND,
        outside=[name for name in runs if not table or name not in table.scores],
        steady_steps=SPAN * SPANS_IN_A_WINDOW,
        side_by_side=side_by_side,
        scored=bool(scores),
        charts=chain(_training_charts(paths, runs), _quality_charts(scores, list(runs))),
        grids=grids,
    )
    with replacing(folder / "report.html") as file:
        file.write(page.encode())
    return folder / "report.html"


def _comparable(rows: list[Scores]) -> list[Scores]:
    return [row for row in rows if row["scorer"] == rows[-1]["scorer"]]


def _summary(runs: Mapping[str, Sequence[Run]], scores: Mapping[str, list[list[Scores]]]) -> list[list[str]]:
    """For each variant, the settings in which the variants differ, and its last scores as means over seeds."""
    configs = {name: asdict(group[0].config) for name, group in runs.items()}
    differing = [
        key for key in next(iter(configs.values())) if key != "seed" and len({c[key] for c in configs.values()}) > 1
    ]
    lasts = [rows[-1] for each in scores.values() for rows in each]
    measures = [
        key
        for key in (lasts[0] if lasts else ())
        if key not in ("step", "scorer") and all(key in last for last in lasts)
    ]
    rows = [["variant", "seeds", "steps", *differing, *measures]]
    for name, group in runs.items():
        means = [f"{fmean(each[-1][key] for each in scores[name]):.4g}" if name in scores else "" for key in measures]
        rows.append(
            [name, str(len(group)), f"{group[0].steps:,}", *(str(configs[name][key]) for key in differing), *means]
        )
    return rows


def _training_charts(
    paths: Mapping[str, Sequence[Path]], runs: Mapping[str, Sequence[Run]]
) -> Iterator[tuple[str, bytes]]:
    aggregates, lams, steady = training_lines(paths, runs)
    yield "The generator's loss F", chart(aggregates, list(runs), "step", "F")
    if steady:
        window = f"the deviation of F's last {SPANS_IN_A_WINDOW} means over {SPAN} steps"
        png = chart(steady, list(runs), "step", "deviation of F", log=True)
        yield f"Steady state: {window}, as a geometric mean over seeds", png
    if lams:
        yield "λ over time", chart(lams, list(runs), "step", "λ")


def _quality_charts(scores: Mapping[str, list[list[Scores]]], names: list[str]) -> Iterator[tuple[str, bytes]]:
    if not scores:
        return
    distance = distance_in(next(iter(scores.values()))[0][-1])
    for axis, label in (("step", "step"), ("seconds", "seconds of training")):
        lines: dict[str, Line] = {}
        for name, seeds in scores.items():
            by_step = [{row["step"]: row for row in rows if distance in row} for rows in seeds]
            if common := sorted(set.intersection(*map(set, by_step))):
                x, y = (
                    np.array([[rows[step][key] for step in common] for rows in by_step]) for key in (axis, distance)
                )
                lines[name] = over_seeds(x.mean(0), y)
        yield f"Quality against {label}: lower is better", chart(lines, names, label, distance, log=True)
