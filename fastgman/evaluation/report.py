"""A sweep's report: one HTML file that needs nothing beside it."""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from html import escape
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

_SHARED = " Runs shared the device, so their seconds do not rank the variants; for that, run one at a time."
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 80rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .8rem; border-bottom: 1px solid #ddd; text-align: left; white-space: nowrap }
.charts, .grids { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(min(30rem, 100%), 1fr)) }
.grids { grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)) } .grids img { image-rendering: pixelated }
figure { margin: 0 } img { width: 100% } figcaption, .note { color: #555 }
"""


def write_report(
    folder: Path,
    paths: Mapping[str, Sequence[Path]],
    runs: Mapping[str, Sequence[Run]],
    table: Comparison | None,
    diverged: Mapping[Path, str],
    side_by_side: bool,
) -> Path:
    """`paths` has each variant's finished runs, and `runs` has them loaded, for the variants that have any."""
    scores = {name: [_comparable(read_evaluations(path / EVALUATIONS)) for path in paths[name]] for name in runs}
    scores = {name: each for name, each in scores.items() if all(each)}
    parts = [f"<h1>Sweep: {escape(folder.name)}</h1>"]
    if diverged:
        rows = [[path.relative_to(folder).as_posix(), why] for path, why in diverged.items()]
        parts += [
            "<h2>Diverged runs</h2>",
            _note("They are left out of all that follows."),
            _table([["run", "cause"], *rows]),
        ]
    if runs:
        parts += ["<h2>Variants</h2>", _table(_summary(runs, scores)), "<h2>GMAM</h2>"]
        parts += [_table(table.rows()), _note(LEGEND)] if table else []
        if outside := [name for name in runs if not table or name not in table.scores]:
            parts.append(
                _note(f"GMAM is undefined for critics that are not trained on the log-loss: {', '.join(outside)}.")
            )
        parts += [
            "<h2>Curves</h2>",
            _note("Lines are means over seeds, and bands span the seeds." + _SHARED * side_by_side),
            '<div class="charts">',
        ]
        parts += [
            *_training_charts(paths, runs),
            *_quality_charts(scores, list(runs)),
            '</div><h2>Samples</h2><div class="grids">',
        ]
        for path in (path for name in runs for path in paths[name]):
            parts.append(_figure((path / PICTURE).read_bytes(), path.relative_to(folder).as_posix()))
        parts.append("</div>")
    head = (
        f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(folder.name)}</title>'
    )
    with replacing(folder / "report.html") as file:
        file.write(
            "\n".join(
                ['<!doctype html><html lang="en">', head, f"<style>{_STYLE}</style>", *parts, "</html>\n"]
            ).encode()
        )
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


def _training_charts(paths: Mapping[str, Sequence[Path]], runs: Mapping[str, Sequence[Run]]) -> Iterator[str]:
    aggregates, lams, steady = training_lines(paths, runs)
    yield _figure(chart(aggregates, list(runs), "step", "F"), "The generator's loss F")
    window = f"the deviation of F's last {SPANS_IN_A_WINDOW} means over {SPAN} steps"
    if steady:
        yield _figure(
            chart(steady, list(runs), "step", "deviation of F", log=True),
            f"Steady state: {window}, as a geometric mean over seeds",
        )
    else:
        yield _note(f"The steady-state curve, {window}, needs {SPAN * SPANS_IN_A_WINDOW} steps.")
    if lams:
        yield _figure(chart(lams, list(runs), "step", "λ"), "λ over time")


def _quality_charts(scores: Mapping[str, list[list[Scores]]], names: list[str]) -> Iterator[str]:
    if not scores:
        yield _note("There are no quality scores. They need labelled data, or the Inception metric.")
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
        yield _figure(chart(lines, names, label, distance, log=True), f"Quality against {label}: lower is better")


def _table(rows: Iterable[Sequence[str]]) -> str:
    cells = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for index, row in enumerate(rows)
        for tag in ["td" if index else "th"]
    )
    return f'<div class="scroll"><table>{"".join(f"<tr>{row}</tr>" for row in cells)}</table></div>'


def _figure(png: bytes, caption: str) -> str:
    image = f'<img alt="{escape(caption)}" src="data:image/png;base64,{b64encode(png).decode()}">'
    return f"<figure>{image}<figcaption>{escape(caption)}</figcaption></figure>"


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'
