"""The scores that a run has had, one line of JSON for each."""

import json
from pathlib import Path
from typing import Any, Protocol

from .files import replacing
from .run import Run

Scores = dict[str, Any]


class Scorer(Protocol):
    def score(self, run: Run) -> Scores:
        """The first entry is a distance, for which lower is better."""

    def identity(self, run: Run) -> str:
        """Scores can be compared only where this is the same."""


def distance_in(row: Scores) -> str:
    return list(row)[2]  # after the step and the seconds


def read_evaluations(path: Path) -> list[Scores]:
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def write_evaluations(rows: list[Scores], path: Path) -> None:
    with replacing(path) as file:
        file.writelines(json.dumps(row).encode() + b"\n" for row in rows)
