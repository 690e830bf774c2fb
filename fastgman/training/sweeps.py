"""Variants × seeds on one copy of the data, ending in a report."""

import json
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import torch
from tqdm import tqdm

from ..config.rules import FLAG, OFF, integer
from ..config.settings import TRAINING_COUNT
from ..data.images import Reading
from ..data.labels import GivenLabels, as_labels, load_labels
from ..data.sources import Source
from ..distributed.group import Group
from ..errors import DivergenceError, RunError, SettingError
from ..evaluation.gmam import gmam, has_gmam
from ..evaluation.quality import Evaluator, makes_images
from ..evaluation.report import MOST_VARIANTS, render_report
from ..evaluation.results import Result, rows_of
from ..evaluation.table import Comparison, compare
from ..runs.evaluations import Scorer
from ..runs.loading import load
from ..runs.run import Run
from ..utils.devices import deterministic_mode
from ..utils.files import Output, is_own_output, writing
from ..utils.run_files import GMAM, REPORT, SCORES, SWEEP_FILES
from ..utils.tables import as_csv
from .pace import FitOptions
from .signals import deferred_stop
from .sweep_plan import Job, OwnDiscriminators, OwnGenerator, Variants, plan_jobs
from .trainer import Trainer

_SIDE_BY_SIDE_ON_A_GPU = 8
_EVALUATIONS, _TRIAL_COUNT = 10, 32
_OUTPUT_KIND = "result of a sweep"


class Sweep(NamedTuple):
    """What `sweep` returns."""

    report: Path
    """The path of report.html."""
    table: Comparison | None
    """The GMAM table. It is None if GMAM applies to no variant with a finished run, or to more than 20."""
    runs: dict[str, list[Path]]
    """The folders of each variant's finished runs."""
    diverged: dict[Path, str]
    """The folders of the other runs, and what happened to each."""
    rows: list[dict[str, Any]]
    """One for each run, as in scores.csv. `pandas.DataFrame` takes them as they are."""


def sweep(
    data: Source | Reading,
    variants: Variants,
    out: str | PathLike[str],
    *,
    steps: int,
    seeds: int | Sequence[int] = 3,
    generator: OwnGenerator | Mapping[str, OwnGenerator] = None,
    discriminators: OwnDiscriminators | Mapping[str, OwnDiscriminators] = None,
    labels: GivenLabels | None = None,
    evaluator: Scorer | None = None,
    evaluate_every: int | None = None,
    keep_every: int | None = None,
    side_by_side: int | None = None,
    device: str | torch.device | None = None,
    backend: str = "auto",
    progress: bool = True,
    share: bool = True,
    overwrite: bool = False,
) -> Sweep:
    """Train each variant with each seed in `out`/variant/seed-N, and write a report. The same call resumes.

    Args:
        variants: configs by name, as `grid` makes them, or the names of presets.
        seeds: a list, or how many, counting up from each config's own.
        generator: your own. A function from a run's config to a module gives each seed its own first weights, while
            a module starts every run from the weights that it has. A mapping gives either for each variant named.
        discriminators: your own, in the same forms, with a list of modules in place of a module.
        labels: a class for each image, if the data do not bring their own.
        evaluator: scores each run as it trains. By default labelled data get the classifier's scores, and others none.
        evaluate_every: by default a tenth of `steps`.
        keep_every: also keep each run's checkpoint at every so many steps.
        side_by_side: how many runs take steps in turn, each on its own CUDA stream; by default 8 on a GPU, else 1.
        share: inside a process group, deal the runs out to its ranks, which must all see `out`.
        overwrite: replace a report.html, scores.csv or gmam.json in `out` that no sweep wrote, or that has changed.
    """
    group = Group(FLAG.check("share", share), "share")
    progress, where, folder = progress and group.leads, group.device(device), Path(out).expanduser().absolute()
    steps = integer(1).check("steps", steps)
    every = (integer(1) | OFF).check("evaluate_every", evaluate_every) or max(steps // _EVALUATIONS, 1)
    unscored = FitOptions(steps, keep_every=(integer(1) | OFF).check("keep_every", keep_every))
    usual_lanes = _SIDE_BY_SIDE_ON_A_GPU if where.type == "cuda" else 1
    lanes = (integer(1) | OFF).check("side_by_side", side_by_side) or usual_lanes
    jobs = plan_jobs(variants, seeds, folder, generator=generator, discriminators=discriminators)
    with group.together():
        outputs = _outputs_in(folder, FLAG.check("overwrite", overwrite)) if group.leads else {}
    _check_shared(folder, group)

    reading = Reading.of(data, progress)
    labels = None if labels is None else as_labels(labels)
    scorer = evaluator
    if scorer is None and (found := labels or load_labels(reading)) is not None:
        scorer = Evaluator(reading, labels=found, count=TRAINING_COUNT, device=where)
    scored = unscored._replace(evaluate_every=every, evaluator=scorer) if scorer else unscored
    diverged: dict[Path, str] = {}

    def stepping(job: Job, stops: list[int]) -> Generator[int, None, None]:
        """Yields how many more steps are done."""
        options = {"device": where, "backend": backend, "progress": False, "data_parallel": False}
        trainer = Trainer(reading, job.config, job.path, **job.networks(), **options)
        if trainer.steps > steps:
            raise RunError(f"{job.path} is already at step {trainer.steps:,}, past this sweep's {steps:,}")
        is_scored = evaluator is not None or makes_images(trainer.snapshot())
        yield trainer.steps
        try:
            with closing(trainer.stepping(scored if is_scored else unscored, stops)) as remaining:
                yield from (1 for _ in remaining)
            if has_gmam(job.config) and not stops:
                run = trainer.snapshot()
                gmam(run, run, reading, count=_TRIAL_COUNT)  # Finite weights may still give NaN in evaluation mode.
        except DivergenceError as error:
            diverged[job.path] = str(error)
            yield steps - trainer.steps

    mine = jobs[group.ranks.rank :: group.ranks.size]
    with (
        deferred_stop() as stops,
        deterministic_mode(where),
        tqdm(total=steps * len(mine), unit="step", disable=not progress) as bar,
    ):
        for first in range(0, len(mine), lanes):
            if not stops:
                _in_turn([stepping(job, stops) for job in mine[first : first + lanes]], where, bar)
    if any(group.all_gather(bool(stops))):
        raise RunError("the sweep was stopped; the same call resumes it")

    diverged = {path: why for each in group.all_gather(diverged) for path, why in each.items()}
    with group.together():
        result = _conclude(jobs, diverged, outputs, reading, where, min(lanes, len(mine)) > 1) if group.leads else None
    result = group.broadcast(result)
    assert result
    return result


def _outputs_in(folder: Path, overwrite: bool) -> dict[str, Output]:
    return {name: Output(folder / name, _OUTPUT_KIND, overwrite or _is_from_0_2(folder / name)) for name in SWEEP_FILES}


def _is_from_0_2(path: Path) -> bool:
    """Release 0.2.0 kept no record of the files that it wrote, so they are known by their form."""
    with suppress(OSError, ValueError, TypeError):
        if path.name == REPORT:
            page = path.read_bytes()
            return page.startswith(b'<!doctype html><html lang="en">\n<meta charset') and b"<h1>Sweep: " in page
        if path.name == GMAM:
            return list(json.loads(path.read_bytes())) == ["scores", "pairs"] and any(path.parent.glob("*/seed-*"))
    return False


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


def _conclude(
    jobs: list[Job],
    diverged: dict[Path, str],
    outputs: dict[str, Output],
    reading: Reading,
    device: torch.device,
    side_by_side: bool,
) -> Sweep:
    """Judge the finished runs, and write the sweep's three files."""
    finished: dict[str, list[Job]] = {job.variant: [] for job in jobs}
    for job in jobs:
        if job.path not in diverged:
            finished[job.variant].append(job)
    judged = {name: group for name, group in finished.items() if group and has_gmam(group[0].config)}

    def loaded(group: list[Job]) -> list[Run]:
        return [load(job.path, device=device, **job.networks()) for job in group]

    table, stale = None, outputs[GMAM].path
    if 0 < len(judged) <= MOST_VARIANTS:
        table = compare({name: loaded(group) for name, group in judged.items()}, reading)
        outputs[GMAM].write(table.as_json())
    elif is_own_output(stale, _OUTPUT_KIND) or _is_from_0_2(stale):
        with writing(stale):
            stale.unlink()

    results = [Result.read(job.variant, job.path, diverged.get(job.path)) for job in jobs]
    rows = rows_of(results, table)
    outputs[SCORES].write(as_csv([rows[0].keys(), *(row.values() for row in rows)]))
    report = outputs[REPORT]
    report.write(render_report(report.path.parent.name, results, table, side_by_side))
    paths = {name: [job.path for job in group] for name, group in finished.items()}
    return Sweep(report.path, table, paths, diverged, rows)


def _in_turn(runs: list[Generator[int, None, None]], device: torch.device, bar: tqdm) -> None:
    """One small run cannot fill a GPU, so each launches its steps on a stream of its own, and they overlap."""
    with ExitStack() as stack:
        lanes = {
            stack.enter_context(closing(run)): torch.cuda.Stream(device) if device.type == "cuda" else None
            for run in runs
        }
        while lanes:
            for run, stream in list(lanes.items()):
                with nullcontext() if stream is None else torch.cuda.stream(stream):
                    done = next(run, None)
                if done is None:
                    del lanes[run]
                else:
                    bar.update(done)
