"""Variants × seeds on one copy of the data, ending in a report."""

import re
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import torch
from tqdm import tqdm

from ..config.rules import FLAG, OFF, integer
from ..config.settings import TRAINING_COUNT, Config
from ..data.images import Reading
from ..data.labels import load_labels
from ..data.samples import Samples
from ..data.sources import Source
from ..distributed.group import Group
from ..errors import DivergenceError, RunError, SettingError
from ..evaluation.gmam import gmam, has_gmam
from ..evaluation.quality import Evaluator
from ..evaluation.report import write_report
from ..evaluation.table import Comparison, compare
from ..runs.evaluations import Scorer
from ..runs.loading import load
from ..utils.devices import deterministic_mode
from ..utils.files import writing
from .pace import FitOptions
from .signals import deferred_stop
from .trainer import Trainer

_SIDE_BY_SIDE_ON_A_GPU = 8
_EVALUATIONS, _TRIAL_COUNT = 10, 32


class Sweep(NamedTuple):
    report: Path
    table: Comparison | None  # None if no variant that GMAM applies to has a finished run
    runs: dict[str, list[Path]]  # each variant's finished runs
    diverged: dict[Path, str]  # the others, and what happened


def sweep(
    data: Source | Reading,
    variants: Mapping[str, Config] | Sequence[str],
    out: str | PathLike[str],
    *,
    steps: int,
    seeds: int | Sequence[int] = 3,
    evaluator: Scorer | None = None,
    evaluate_every: int | None = None,
    side_by_side: int | None = None,
    device: str | torch.device | None = None,
    backend: str = "auto",
    progress: bool = True,
    share: bool = True,
) -> Sweep:
    """Train each variant with each seed in `out`/variant/seed-N, and write `out`/report.html. The same call resumes.

    Args:
        variants: configs by name, or the names of presets.
        seeds: a list, or how many, counting up from each config's own.
        evaluator: scores each run as it trains. By default labelled data get the classifier's scores, and others none.
        evaluate_every: by default a tenth of `steps`.
        side_by_side: how many runs take steps in turn, each on its own CUDA stream; by default 8 on a GPU, else 1.
        share: inside a process group, deal the runs out to its ranks, which must all see `out`.
    """
    group = Group(FLAG.check("share", share), "share")
    progress, where, folder = progress and group.leads, group.device(device), Path(out).expanduser().absolute()
    steps, every = integer(1).check("steps", steps), (integer(1) | OFF).check("evaluate_every", evaluate_every)
    at_once = (integer(1) | OFF).check("side_by_side", side_by_side) or (
        _SIDE_BY_SIDE_ON_A_GPU if where.type == "cuda" else 1
    )
    planned = _planned(variants, seeds, folder)
    _check_shared(folder, group)
    jobs = [job for runs in planned.values() for job in runs.items()][group.ranks.rank :: group.ranks.size]

    reading = Reading.of(data, progress)
    samples = {size: Samples(reading.images(size)) for size in dict.fromkeys(config.image_size for _, config in jobs)}
    if evaluator is None and (labels := load_labels(reading)) is not None:
        evaluator = Evaluator(reading, labels=labels, count=TRAINING_COUNT, device=where)
    schedule = FitOptions(
        steps, evaluate_every=(every or max(steps // _EVALUATIONS, 1)) if evaluator else None, evaluator=evaluator
    )

    def stepping(path: Path, config: Config, stops: list[int]) -> Generator[int, None, None]:
        """Yields how many more steps are done."""
        trainer = Trainer(
            samples[config.image_size], config, path, device=where, backend=backend, progress=False, data_parallel=False
        )
        if trainer.steps > steps:
            raise RunError(f"{path} is already at step {trainer.steps:,}, past this sweep's {steps:,}")
        yield trainer.steps
        try:
            with closing(trainer.stepping(schedule, stops)) as remaining:
                yield from (1 for _ in remaining)
            if has_gmam(run := trainer.snapshot()) and not stops:
                gmam(run, run, reading, count=_TRIAL_COUNT)  # finite weights may still give NaN in evaluation mode
        except DivergenceError as error:
            diverged[path] = str(error)
            yield steps - trainer.steps

    diverged: dict[Path, str] = {}
    with (
        deferred_stop() as stops,
        deterministic_mode(where),
        tqdm(total=steps * len(jobs), unit="step", disable=not progress) as bar,
    ):
        for first in range(0, len(jobs), at_once):
            if not stops:
                _in_turn([stepping(*job, stops) for job in jobs[first : first + at_once]], where, bar)
    if any(group.all_gather(bool(stops))):
        raise RunError("the sweep was stopped; the same call resumes it")

    diverged = {path: why for each in group.all_gather(diverged) for path, why in each.items()}
    with group.together():
        result = _concluded(planned, diverged, folder, reading, where, at_once > 1) if group.leads else None
    result = group.broadcast(result)
    assert result
    return result


def _check_shared(folder: Path, group: Group) -> None:
    """Rank 0 reads every run for the report, and should not find out at the end that it cannot."""
    if group.alone:
        return
    token = folder / f".{group.broadcast(uuid4().hex)}"
    with group.together(), writing(folder):
        if group.leads:
            token.mkdir(parents=True)
    seen = group.all_gather(token.exists())
    if group.leads:
        token.rmdir()
    if not all(seen):
        raise SettingError(f"the ranks of a sweep need one shared folder, and rank {seen.index(False)} sees another")


def _concluded(
    planned: dict[str, dict[Path, Config]],
    diverged: dict[Path, str],
    folder: Path,
    reading: Reading,
    device: torch.device,
    side_by_side: bool,
) -> Sweep:
    finished = {name: [path for path in runs if path not in diverged] for name, runs in planned.items()}
    loaded = {name: [load(path, device=device) for path in paths] for name, paths in finished.items() if paths}
    comparable = {name: runs for name, runs in loaded.items() if has_gmam(runs[0])}
    table = compare(comparable, reading) if comparable else None
    if table:
        table.write(folder / "gmam.json")
    return Sweep(write_report(folder, finished, loaded, table, diverged, side_by_side), table, finished, diverged)


def _planned(
    variants: Mapping[str, Config] | Sequence[str], seeds: int | Sequence[int], out: Path
) -> dict[str, dict[Path, Config]]:
    if isinstance(variants, str) or not variants:
        raise SettingError("variants must be a list of presets, or a mapping of names to configs, and not empty")
    planned: dict[str, dict[Path, Config]] = {}
    folders: dict[str, str] = {}
    for name, config in (
        variants if isinstance(variants, Mapping) else {n: Config.preset(n) for n in variants}
    ).items():
        if not isinstance(name, str) or not isinstance(config, Config):
            raise SettingError(f"variant {name!r} must be a name with a fastgman.Config")
        safe = re.sub(r"[^\w.,=+-]+", "_", name).strip(".") or "_"
        if folders.setdefault(safe.casefold(), name) != name:
            raise SettingError(f"variants {folders[safe.casefold()]!r} and {name!r} would share the folder {safe!r}")
        chosen = (
            seeds
            if isinstance(seeds, Sequence) and seeds
            else range(config.seed, config.seed + integer(1).check("seeds", seeds))
        )
        planned[name] = {out / safe / f"seed-{seed}": replace(config, seed=seed) for seed in chosen}
    return planned


def _in_turn(runs: list[Generator[int, None, None]], device: torch.device, bar: tqdm) -> None:
    """One small run cannot fill a GPU, so each launches its steps on a stream of its own, and they overlap."""
    with ExitStack() as stack:
        lanes = {
            stack.enter_context(closing(run)): torch.cuda.Stream(device) if device.type == "cuda" else None
            for run in runs
        }
        while lanes:
            for run, stream in list(lanes.items()):
                with torch.cuda.stream(stream):
                    done = next(run, None)
                if done is None:
                    del lanes[run]
                else:
                    bar.update(done)
