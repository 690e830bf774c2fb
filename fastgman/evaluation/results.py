"""What each run of a sweep came to, as a row of scores.csv."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from math import inf, isnan
from pathlib import Path
from typing import Any

from ..config.settings import Config
from ..models.state import STEP
from ..runs.checkpoint import read_checkpoint
from ..runs.evaluations import Scores, distance_in, read_evaluations
from ..utils.run_files import CHECKPOINT, EVALUATIONS
from .table import Comparison

Row = dict[str, Any]


@dataclass(frozen=True)
class Result:
    """It holds no weights, so a sweep can keep thousands."""

    variant: str
    path: Path
    config: Config
    steps: int
    seconds: float
    failure: str | None
    evaluations: list[Scores]  # Those by the scorer of the last step. A run that failed has none.

    @classmethod
    def read(cls, variant: str, path: Path, failure: str | None) -> "Result":
        saved = read_checkpoint(path / CHECKPOINT)
        steps = int(saved.state[STEP])
        rows = [] if failure else read_evaluations(path / EVALUATIONS)
        scorers = [row["scorer"] for row in rows if row["step"] == steps]
        alike = sorted((row for row in rows if row["scorer"] in scorers[-1:]), key=lambda row: row["step"])
        return cls(variant, path, saved.spec.config, steps, saved.seconds, failure, alike)

    @property
    def scores(self) -> Scores:
        """Of the last step, with the distance first."""
        last = self.evaluations[-1] if self.evaluations else {}
        return {name: value for name, value in last.items() if name not in ("step", "seconds", "scorer")}

    @property
    def images_per_step(self) -> int:
        """The real images that all of a step's updates take."""
        return self.config.images_per_step * self.config.critic_steps


def rows_of(results: Sequence[Result], table: Comparison | None) -> list[Row]:
    """All rows have the same keys. Their values are numbers, booleans, strings or None."""
    scores = list(dict.fromkeys(name for result in results for name in result.scores))
    gmam = {name: iter(each) for name, each in table.by_seed.items()} if table else {}
    in_seed_order = sorted((each for each in results if not each.failure), key=lambda each: each.config.seed)
    gmam_of = {each.path: next(gmam[each.variant]) for each in in_seed_order if each.variant in gmam}
    rows = []
    for result in results:
        best = min(result.evaluations, key=distance_of, default=None)
        first = {
            "variant": result.variant,
            "seed": result.config.seed,
            "failed": result.failure is not None,
            "steps": result.steps,
            "images_per_step": result.images_per_step,
            "seconds": result.seconds,
        }
        last = {
            "best_distance": best and best[distance_in(best)],
            "best_step": best and best["step"],
            "scorer": best and best["scorer"],
            "gmam": gmam_of.get(result.path),
        }
        for name, value in asdict(result.config).items():
            if name != "seed":
                last["config_precision" if name == "precision" else name] = value  # A score has that name.
        last |= {"folder": f"{result.path.parent.name}/{result.path.name}", "failure": result.failure}
        taken, found = first.keys() | last.keys(), result.scores
        row = first | {f"score_{name}" if name in taken else name: found.get(name) for name in scores} | last
        rows.append({name: _as_cell(value) for name, value in row.items()})
    return rows


def distance_of(evaluation: Scores) -> float:
    """For ranking, in which NaN is the worst."""
    distance = evaluation[distance_in(evaluation)]
    return inf if isnan(distance) else distance


def _as_cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, tuple | list | dict) else value
