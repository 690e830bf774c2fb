"""The scores that a run has had, one line of JSON for each, and the checkpoint with the best of them."""

import json
from collections.abc import Mapping
from math import isnan
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from ..errors import SettingError
from ..models.state import STEP
from ..utils.files import replacing
from ..utils.run_files import BEST, EVALUATIONS
from .checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from .run import Run

Scores = dict[str, Any]


@runtime_checkable
class Scorer(Protocol):
    """What `fit` and `sweep` need of an `evaluator`. Any object with these two methods is one."""

    def score(self, run: Run) -> Scores:
        """Numbers by name. The first is a distance, for which lower is better."""

    def identity(self, run: Run) -> str:
        """Scores can be compared only where this is the same."""


def distance_in(row: Scores) -> str:
    return list(row)[2]  # after the step and the seconds


def read_evaluations(path: Path) -> list[Scores]:
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def write_evaluations(rows: list[Scores], path: Path) -> None:
    with replacing(path) as file:
        file.writelines(json.dumps(row).encode() + b"\n" for row in rows)


def add_evaluation(folder: Path, run: Run, checkpoint: Checkpoint, scorer: Scorer) -> None:
    """Score the run, unless this step has its score, and keep its checkpoint if that is the best so far."""

    def row_of(run: Run, seconds: float) -> Scores:
        return {"step": run.steps, "seconds": round(seconds, 3), **_checked(scorer.score(run)), "scorer": identity}

    rows, identity = read_evaluations(folder / EVALUATIONS), scorer.identity(run)
    alike = [row for row in rows if row["scorer"] == identity]
    if any(row["step"] == run.steps for row in alike):
        return
    if rows and not alike and (folder / BEST).exists():  # the best so far must be judged by the new measure
        best = read_checkpoint(folder / BEST)
        if int(best.state[STEP]) != run.steps:
            alike.append(row_of(Run(run.spec, best.state, run.device, run.data_digest), best.seconds))
            rows += alike
    row = row_of(run, checkpoint.seconds)
    distance = distance_in(row)
    if not isnan(row[distance]) and not any(other[distance] <= row[distance] for other in alike):
        write_checkpoint(checkpoint, folder / BEST)
    write_evaluations([*rows, row], folder / EVALUATIONS)


def _checked(scores: Any) -> Scores:
    """NumPy's numbers and tensors become Python's, which JSON takes."""
    if isinstance(scores, Mapping) and scores and scores.keys().isdisjoint(("step", "seconds", "scorer")):
        plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in scores.items()}
        if isinstance(next(iter(plain.values())), int | float):
            return plain
    raise SettingError(
        f"an evaluator's score() must return numbers by name, and none named step, seconds or scorer; got {scores!r}"
    )
