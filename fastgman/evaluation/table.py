"""The paper's table: every variant against every other, over seeds."""

import csv
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, stdev

import torch

from ..data.images import Reading
from ..data.sources import Source
from ..errors import RunError, SettingError
from ..runs.run import Run
from ..utils.files import replacing
from ..utils.tables import aligned
from .gmam import COUNT, Arena, Gmam
from .subjects import RunLike, as_run

LEGEND = "A cell is GMAM(row, column): positive favours the column. ± is the deviation over seeds; * is indeterminate."


@dataclass(frozen=True)
class Score:
    mean: float
    deviation: float | None  # over seeds; None with one
    indeterminate: bool = False
    first: float | None = None  # a pair's two logarithms, as in Gmam
    second: float | None = None

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {self.deviation:.3f}"
        return f"{self.mean:+.3f}{spread}{' *' * self.indeterminate}"


@dataclass(frozen=True)
class Comparison:
    """Variants are in order of score, best first."""

    scores: dict[str, Score]  # of variant v: Σ_a GMAM(a, v)
    pairs: dict[str, dict[str, Score]]  # [a][b] is GMAM(a, b)

    def rows(self) -> list[list[str]]:
        """As text, with a header."""
        cells = {a: ["" if a == b else str(score) for b, score in row.items()] for a, row in self.pairs.items()}
        return [["variant", "score", *self.scores], *([name, str(self.scores[name]), *cells[name]] for name in cells)]

    def __str__(self) -> str:
        return f"{aligned(self.rows())}\n\n{LEGEND}"

    def write(self, path: str | os.PathLike[str]) -> None:
        """As .json, or as .csv with a row for each pair and, with no opponent, for each score."""
        path = check_table_path(path)
        text = io.StringIO()
        if path.suffix.lower() == ".json":
            json.dump(asdict(self), text, indent=1)
        else:
            table = csv.writer(text)
            table.writerow(["variant", "opponent", "gmam", "deviation", "indeterminate", "first", "second"])
            for name, score in self.scores.items():
                against = {"": score} | {other: row[name] for other, row in self.pairs.items() if other != name}
                table.writerows(
                    [_as_text(name), _as_text(other), *asdict(each).values()] for other, each in against.items()
                )
        with replacing(path) as file:
            file.write(text.getvalue().encode())


def check_table_path(path: str | os.PathLike[str]) -> Path:
    if Path(path).suffix.lower() not in (".json", ".csv"):
        raise SettingError(f"the table's file must be .json or .csv; got {str(path)!r}")
    return Path(path).expanduser()


def _as_text(name: str) -> str:
    """A spreadsheet would run these as formulas."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


def compare(
    runs: Iterable[RunLike] | Mapping[str, Sequence[RunLike]],
    data: Source | Reading,
    *,
    count: int = COUNT,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> Comparison:
    """The GMAM table. Runs that differ only in their seed form one variant, unless a mapping names the variants."""
    if isinstance(runs, str | os.PathLike):
        raise SettingError("runs must be a list of runs, not one path")
    if isinstance(runs, Mapping):
        variants = {name: [as_run(run, device) for run in group] for name, group in runs.items()}
    else:
        variants = _grouped(runs, device)
    if not variants or not all(variants.values()):
        raise SettingError("runs must hold at least one run, and so must each variant")
    arena, rounds = Arena(data, count, seed), max(map(len, variants.values()))
    for name, group in variants.items():
        try:
            for run in group:
                arena.gmam(run, run)
        except RunError as error:
            raise RunError(f"{name}: {error}") from error
    # In round i, each variant fields its i-th seed.
    teams = {
        name: list(islice(cycle(sorted(group, key=lambda run: run.config.seed)), rounds))
        for name, group in variants.items()
    }
    duels = {(a, b): list(map(arena.gmam, teams[a], teams[b])) for a in teams for b in teams}

    def cell(a: str, b: str) -> Score:
        distinct = duels[a, b][: max(len(variants[a]), len(variants[b]))]
        mean = Gmam(*map(fmean, zip(*distinct, strict=True)))
        return Score(mean.score, _deviation([duel.score for duel in distinct]), mean.indeterminate, *mean)

    def total(v: str) -> Score:
        by_round = [sum(duels[a, v][i].score for a in teams) for i in range(rounds)]
        return Score(sum(cell(a, v).mean for a in teams), _deviation(by_round))

    totals = {name: total(name) for name in teams}
    order = sorted(teams, key=lambda name: -totals[name].mean)
    return Comparison({name: totals[name] for name in order}, {a: {b: cell(a, b) for b in order} for a in order})


def _deviation(values: list[float]) -> float | None:
    return stdev(values) if len(values) > 1 else None


def _grouped(runs: Iterable[RunLike], device: str | torch.device | None) -> dict[str, list[Run]]:
    def joins(run: Run, other: Run) -> bool:
        alike = replace(run.config, seed=other.config.seed) == other.config and run.steps == other.steps
        built_in = not run.spec.own_networks and not other.spec.own_networks
        return alike and built_in and run.data_digest == other.data_digest and run.config.seed != other.config.seed

    groups: list[list[tuple[str, Run]]] = []
    for index, given in enumerate(runs):
        name, run = os.fspath(given) if isinstance(given, str | os.PathLike) else f"run {index}", as_run(given, device)
        if group := next((each for each in groups if all(joins(run, other) for _, other in each)), None):
            group.append((name, run))
        else:
            groups.append([(name, run)])
    named: dict[str, list[Run]] = {}
    for group in groups:
        names = [name for name, _ in group]
        name = names[0] if len(names) == 1 else os.path.commonprefix(names) + "*"  # noqa: RUF071 (a glob)
        while name in named:
            name = f"{name} ({names[0]})"
        named[name] = [run for _, run in group]
    return named
