"""Variants × seeds on one copy of the data, ending in a report."""

import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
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
from ..engine.dispatch.branching import without_branches
from ..errors import DataError, DivergenceError, RunError, SettingError
from ..evaluation.gmam import has_gmam
from ..evaluation.judging import check_finite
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
_EVALUATIONS = 10
_OUTPUT_KIND = "result of a sweep"


class Sweep(NamedTuple):
    """What `sweep` returns."""

    report: Path
    """The path of report.html."""
    table: Comparison | None
    """The GMAM table. It is None if the report has none, as with more than 20 variants."""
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
            On a GPU, a sweep with own networks or a registered formula runs one at a time.
        share: inside a process group, deal the runs out to its ranks, which must all see `out`.
        overwrite: replace a report.html, scores.csv or gmam.json in `out` that no sweep wrote, or that has changed.
    """
    group = Group(FLAG.check("share", share), "share")
    progress, where, folder = progress and group.leads, group.device(device), Path(out).expanduser().absolute()
    steps = integer(1).check("steps", steps)
    every = (integer(1) | OFF).check("evaluate_every", evaluate_every) or max(steps // _EVALUATIONS, 1)
    unscored = FitOptions(steps, keep_every=(integer(1) | OFF).check("keep_every", keep_every))
    if not isinstance(evaluator, Scorer | None):
        raise SettingError(f"evaluator must be a fastgman.Evaluator, or have its score and identity; got {evaluator!r}")
    jobs = plan_jobs(variants, seeds, folder, generator=generator, discriminators=discriminators)
    lanes = _lanes_for(jobs, side_by_side, where)
    with group.together():
        outputs = _outputs_in(folder, FLAG.check("overwrite", overwrite)) if group.leads else {}
    _check_shared(folder, group)

    reading = Reading.of(data, progress)
    labels = None if labels is None else as_labels(labels)
    conditional = any(job.config.conditional for job in jobs)
    known_labels = labels or (load_labels(reading) if conditional or evaluator is None else None)
    if conditional and known_labels is None:
        raise DataError("a variant is conditional, and the data bring no labels; give labels=")
    scorer = evaluator
    if scorer is None and known_labels is not None:
        scorer = Evaluator(reading, labels=known_labels, count=TRAINING_COUNT, device=where)
    scored = unscored._replace(evaluate_every=every, evaluator=scorer) if scorer else unscored
    diverged: dict[Path, str] = {}

    def stepping(job: Job, stops: list[int]) -> Generator[int, None, None]:
        """Yields how many more steps are done."""
        with _naming(job.variant):
            trainer = Trainer(
                reading,
                job.config,
                job.path,
                labels=labels if job.config.conditional else None,
                device=where,
                backend=backend,
                progress=False,
                data_parallel=False,
                **job.networks(),
            )
        if trainer.steps > steps:
            raise RunError(f"{job.path} is already at step {trainer.steps:,}, past this sweep's {steps:,}")
        is_scored = scorer is not None and (scorer is evaluator or makes_images(trainer.snapshot()))
        yield trainer.steps
        try:
            with closing(trainer.stepping(scored if is_scored else unscored, stops)) as remaining:
                yield from (1 for _ in remaining)
            if not stops:
                check_finite(trainer.snapshot())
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
    result = None
    with group.together():
        if group.leads:
            table = _gmam_table([job for job in jobs if job.path not in diverged], reading, labels, where)
            result = _conclude(jobs, diverged, table, outputs, side_by_side=min(lanes, len(mine)) > 1)
    result = group.broadcast(result)
    assert result
    return result


@contextmanager
def _naming(variant: str) -> Iterator[None]:
    """Say which variant does not fit the data or its networks."""
    try:
        yield
    except (SettingError, DataError) as error:
        raise type(error)(f"variant {variant}: {error}") from error


def _lanes_for(jobs: list[Job], side_by_side: int | None, device: torch.device) -> int:
    """How many runs take steps in turn."""
    lanes = (integer(1) | OFF).check("side_by_side", side_by_side)
    if device.type != "cuda":
        return lanes or 1
    # Users' code may draw from CUDA's global generator, whose state graphs on several streams would race for.
    return 1 if any(job.own or job.config.has_own_formula for job in jobs) else lanes or _SIDE_BY_SIDE_ON_A_GPU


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


def _gmam_table(
    finished: list[Job], reading: Reading, labels: GivenLabels | None, device: torch.device
) -> Comparison | str | None:
    """The table, or why it is left out. It is None if GMAM applies to no variant."""
    judged = [job for job in finished if has_gmam(job.config)]
    variants: dict[str, list[Run]] = {job.variant: [] for job in judged}
    if len(variants) > MOST_VARIANTS:
        return f"its cost grows with the square of the variants, and {len(variants):,} are more than {MOST_VARIANTS}"
    for job in judged:
        variants[job.variant].append(load(job.path, device=device, **job.networks()))
    try:
        return compare(variants, reading, labels=labels) if variants else None
    except RunError as error:  # Variants that cannot judge each other still get their report.
        return str(error)


def _conclude(
    jobs: list[Job],
    diverged: dict[Path, str],
    comparison: Comparison | str | None,
    outputs: dict[str, Output],
    side_by_side: bool,
) -> Sweep:
    """Write the sweep's three files."""
    table = comparison if isinstance(comparison, Comparison) else None
    gmam_file = outputs[GMAM].path
    if table:
        outputs[GMAM].write(table.as_json())
    elif is_own_output(gmam_file, _OUTPUT_KIND) or _is_from_0_2(gmam_file):
        with writing(gmam_file):
            gmam_file.unlink()  # It is of an earlier, smaller sweep.

    results = [Result.read(job.variant, job.path, diverged.get(job.path)) for job in jobs]
    rows = rows_of(results, table)
    outputs[SCORES].write(as_csv([rows[0].keys(), *(row.values() for row in rows)]))
    report = outputs[REPORT].path
    outputs[REPORT].write(render_report(report.parent.name, results, comparison, side_by_side))

    finished: dict[str, list[Path]] = {job.variant: [] for job in jobs}
    for job in jobs:
        if job.path not in diverged:
            finished[job.variant].append(job.path)
    return Sweep(report, table, finished, diverged, rows)


def _in_turn(runs: list[Generator[int, None, None]], device: torch.device, bar: tqdm) -> None:
    """One small run cannot fill a GPU, so each launches its steps on a stream of its own, and they overlap."""
    with ExitStack() as stack, without_branches() if len(runs) > 1 else nullcontext():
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
