"""What the studies share: their options, training through `sweep`, timing steps, and the results file."""

import json
from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch

from fastgman import Config, sweep
from fastgman.data.images import Reading
from fastgman.runs.evaluations import Scorer, read_evaluations
from fastgman.training.sweeps import Sweep
from fastgman.utils.run_files import EVALUATIONS

from ..provenance import ROOT, provenance
from ..timing import seconds_of

SCORED = 5000  # images in each evaluation
Row = dict[str, Any]


def parser_for(study: str, about: str | None, has_full_size: bool = False) -> ArgumentParser:
    parser, name = ArgumentParser(prog=f"python -m bench.studies.{study}", description=about), study.replace("_", "-")
    if has_full_size:
        full = {"action": BooleanOptionalAction, "default": torch.cuda.is_available()}
        parser.add_argument("--full", **full, help="full size (default: on a GPU)")
    parser.add_argument("--work", type=Path, default=Path("runs", "studies", name), help="the folder for the runs")
    parser.add_argument("--results", type=Path, default=ROOT / "bench" / "results" / f"study-{name}.json")
    return parser


def trained(
    data: Reading,
    variants: Mapping[str, Config],
    out: Path,
    steps: int,
    seeds: Sequence[int],
    scorer: Scorer | None,
    scorings: int,
) -> tuple[list[Row], Sweep]:
    """A row for each run, with its scores by step unless it diverged."""
    result = sweep(
        data, variants, out, steps=steps, seeds=seeds, evaluator=scorer, evaluate_every=max(steps // scorings, 1)
    )
    rows = []
    for name, paths in result.runs.items():
        finished = {path.name: read_evaluations(path / EVALUATIONS) for path in paths}
        for seed in seeds:
            scores = finished.get(f"seed-{seed}")
            kept = [
                {key: value for key, value in each.items() if key not in ("seconds", "scorer")} for each in scores or ()
            ]
            rows.append({"variant": name, "seed": seed, "steps": steps, "diverged": scores is None, "scores": kept})
    return rows, result


def step_seconds(steps: Mapping[str, Callable[[], object]], turns: int = 5) -> dict[str, float]:
    """Timed in turn and apart from the runs, whose own clocks depend on what else the machine did."""
    times = [{name: seconds_of(step, least=0.5) for name, step in steps.items()} for _ in range(turns)]
    return {name: median(turn[name] for turn in times) for name in steps}


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    """So that a study that is run again repeats neither a long computation nor a choice made from timings."""
    if not path.exists():
        contents = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(contents)
    return json.loads(path.read_text())


def write_results(path: Path, **results: Any) -> None:
    """One line for each run, with five significant digits."""
    rounded = json.loads(json.dumps(provenance() | results), parse_float=lambda text: float(f"{float(text):.5g}"))

    def text(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return json.dumps(value)

    path.write_text("{\n" + ",\n".join(f' "{key}": {text(value)}' for key, value in rounded.items()) + "\n}\n")
    print(f"The results are in {path}")
