"""The paper's table: every variant against every other, over seeds."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import cycle, islice, product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

from ..data.labels import GivenLabels
from ..errors import RunError, SettingError
from ..utils.files import Output
from ..utils.tables import aligned, as_csv
from .gmam import Arena, Gmam
from .judging import COUNT, Draws
from .subjects import OWN_DATA, Data, data_for
from .variants import Runs, named_variants, variants_in

LEGEND = "A cell is GMAM(row, column): positive favours the column. ± is the deviation over seeds; * is indeterminate."


@dataclass(frozen=True)
class Score:
    """GMAM as a mean over seeds."""

    mean: float
    deviation: float | None  # over seeds; None with one
    indeterminate: bool = False
    first: float | None = None  # a pair's two logarithms, as in Gmam
    second: float | None = None

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {self.deviation:.3f}"
        return f"{self.mean:+z.3f}{spread}{' *' * self.indeterminate}"


@dataclass(frozen=True)
class Comparison:
    """The GMAM table, which prints as text. Variants are in order of score, best first."""

    scores: dict[str, Score]
    """Each variant's column, summed: the `mean`, and the `deviation` over seeds, which is None with one seed."""
    pairs: dict[str, dict[str, Score]]
    """`pairs[a][b]` is GMAM(a, b), which also has `indeterminate` and its two logarithms, `first` and `second`."""
    by_seed: dict[str, list[float]]
    """The score of each of a variant's runs, in the order of their seeds."""

    def rows(self) -> list[list[str]]:
        """As text, with a header."""
        cells = {a: ["" if a == b else str(score) for b, score in row.items()] for a, row in self.pairs.items()}
        return [["variant", "score", *self.scores], *([name, str(self.scores[name]), *cells[name]] for name in cells)]

    def __str__(self) -> str:
        # A grid's names are too long to stand over the columns of a terminal.
        _, *rows = self.rows()
        numbers = [str(number) for number in range(1, len(rows) + 1)]
        numbered = [[number, *row] for number, row in zip(numbers, rows, strict=True)]
        return f"{aligned([['', 'variant', 'score', *numbers], *numbered])}\n\n{LEGEND}"

    def write(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a .json file, or a .csv file with a row for each pair and, with no opponent, for each score.

        A file that is not an earlier table is refused, unless `overwrite` is set.
        """
        output = table_output(path, overwrite)
        output.write(self.as_json() if output.path.suffix.lower() == ".json" else as_csv(self._records()))

    def as_json(self) -> bytes:
        """The contents of the .json file."""
        return json.dumps(asdict(self), indent=1).encode()

    def _records(self) -> Iterator[list[Any]]:
        yield ["variant", "opponent", "gmam", "deviation", "indeterminate", "first", "second"]
        for name, score in self.scores.items():
            against = {"": score} | {other: row[name] for other, row in self.pairs.items() if other != name}
            yield from ([name, other, *asdict(each).values()] for other, each in against.items())


def table_output(path: str | os.PathLike[str], overwrite: bool) -> Output:
    if Path(path).suffix.lower() not in (".json", ".csv"):
        raise SettingError(f"the table's file must be .json or .csv; got {str(path)!r}")
    return Output(Path(path).expanduser(), "table", overwrite)


def compare(
    runs: Runs | Mapping[str, Runs],
    data: Data = OWN_DATA,
    *,
    count: int = COUNT,
    seed: int = 0,
    labels: GivenLabels | None = None,
    device: str | torch.device | None = None,
) -> Comparison:
    """The GMAM table of some runs, of the variants' folders of a sweep, or of a whole sweep's folder.

    Runs that differ only in their seed form one variant, unless a mapping names the variants. `data` and
    `labels` are as for `gmam`.
    """
    variants = named_variants(runs, device) if isinstance(runs, Mapping) else variants_in(runs, device)
    if not variants or not all(variants.values()):
        raise SettingError("there must be at least one run to compare, and one in each variant")
    reading, labels = data_for([run for group in variants.values() for run in group], data, labels)
    arena, rounds = Arena(Draws(reading, labels, count, seed)), max(map(len, variants.values()))
    for name, group in variants.items():
        try:
            for run in group:
                arena.aggregate(run, run)
        except RunError as error:
            raise RunError(f"{name}: {error}") from error

    # In round i, each variant fields its i-th seed.
    teams = {
        name: list(islice(cycle(sorted(group, key=lambda run: run.config.seed)), rounds))
        for name, group in variants.items()
    }
    for players in zip(*teams.values(), strict=True):
        for maker, judge in product(players, players):
            arena.aggregate(judge, maker)
    duels = {(a, b): list(map(arena.gmam, teams[a], teams[b])) for a in teams for b in teams}

    def cell(a: str, b: str) -> Score:
        distinct = duels[a, b][: max(len(variants[a]), len(variants[b]))]
        mean = Gmam(*map(fmean, zip(*distinct, strict=True)))
        return Score(mean.score, _deviation([duel.score for duel in distinct]), mean.indeterminate, *mean)

    by_round = {b: [sum(duels[a, b][i].score for a in teams) for i in range(rounds)] for b in teams}
    totals = {b: Score(sum(cell(a, b).mean for a in teams), _deviation(by_round[b])) for b in teams}
    order = sorted(teams, key=lambda name: -totals[name].mean)
    return Comparison(
        scores={name: totals[name] for name in order},
        pairs={a: {b: cell(a, b) for b in order} for a in order},
        by_seed={name: by_round[name][: len(variants[name])] for name in order},
    )


def _deviation(values: list[float]) -> float | None:
    return stdev(values) if len(values) > 1 else None
