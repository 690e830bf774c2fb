"""Sorting the runs and the sweeps' folders that `compare` is given into named variants."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from ..errors import RunError
from ..runs.run import Run
from .gmam import has_gmam
from .judging import check_finite
from .subjects import RunLike, as_run, is_run_folder, runs_under

Device = str | torch.device | None
Runs = RunLike | Iterable[RunLike]


def named_variants(given: Mapping[str, Runs], device: Device) -> dict[str, list[Run]]:
    """Each name has one run, or several, or a variant's folder."""
    return {
        name: [run for group in variants_in(runs, device).values() for run in group] for name, runs in given.items()
    }


def variants_in(given: Runs, device: Device) -> dict[str, list[Run]]:
    """A sweep's variant is named by its folder, and other runs by their paths."""
    singles: list[tuple[str, Run]] = []
    swept: list[Path] = []
    for index, each in enumerate(given if isinstance(given, Iterable) and not isinstance(given, str) else [given]):
        if not isinstance(each, str | os.PathLike):
            singles.append((f"run {index}", as_run(each)))
            continue
        path = Path(each).expanduser()
        if not is_run_folder(path) and (inside := runs_under(path)):
            swept += [run.resolve() for run in inside]
        elif not _lies_beside_variants(path):
            singles.append((os.fspath(each), as_run(each, device)))

    variants = _of_sweeps(dict.fromkeys(swept), device)
    for group in _by_seed(singles):
        names = [name for name, _ in group]
        name = names[0] if len(names) == 1 else os.path.commonprefix(names) + "*"  # noqa: RUF071 (a glob)
        while name in variants:
            name = f"{name} ({names[0]})"
        variants[name] = [run for _, run in group]
    return variants


def _lies_beside_variants(path: Path) -> bool:
    """The shell's sweep/* also brings the report, the tables and the user's notes."""
    return path.is_file() and path.suffix != ".safetensors" and bool(runs_under(path.parent))


def _of_sweeps(paths: Iterable[Path], device: Device) -> dict[str, list[Run]]:
    """As in a sweep's own table, runs that failed or that GMAM does not apply to are left out."""
    runs = {path: as_run(path, device) for path in paths}
    last_step: dict[Path, int] = defaultdict(lambda: 1)
    for path, run in runs.items():
        last_step[path.parent.parent] = max(last_step[path.parent.parent], run.steps)

    variants: dict[str, list[Run]] = defaultdict(list)
    for path, run in runs.items():
        if reason := _why_left_out(run, last_step[path.parent.parent]):
            warnings.warn(f"{path} is left out: {reason}", stacklevel=4)
        else:
            variants[path.parent.relative_to(os.path.commonpath(list(last_step))).as_posix()].append(run)
    return dict(variants)


def _why_left_out(run: Run, last_step: int) -> str | None:
    if run.steps < last_step:
        return f"it stopped early, at step {run.steps:,}"
    if not has_gmam(run.config):
        return f"GMAM is undefined for {run.config.objective!r}"
    try:
        check_finite(run)
    except RunError as error:  # It has diverged, or it needs the user's own networks.
        return str(error)
    return None


def _by_seed(runs: Iterable[tuple[str, Run]]) -> list[list[tuple[str, Run]]]:
    groups: list[list[tuple[str, Run]]] = []
    for name, run in runs:
        matching = [group for group in groups if all(_differ_only_in_seed(run, other) for _, other in group)]
        if matching:
            matching[0].append((name, run))
        else:
            groups.append([(name, run)])
    return groups


def _differ_only_in_seed(run: Run, other: Run) -> bool:
    """A config does not describe users' own networks, so runs with those are never taken to be alike."""
    return (
        run.config.seed != other.config.seed
        and replace(run.config, seed=other.config.seed) == other.config
        and (run.steps, run.data_digest) == (other.steps, other.data_digest)
        and not (run.spec.own_networks or other.spec.own_networks)
    )
