"""What users hand in to be judged: runs in their several forms, or sets of images."""

from collections.abc import Sequence
from contextlib import suppress
from enum import Enum
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from ..data.images import Reading
from ..data.labels import GivenLabels, Labels, as_labels, load_labels
from ..data.samples import Samples, load_samples
from ..data.sources import Source, name_of
from ..errors import DataError, RunError
from ..runs.loading import load
from ..runs.recipe import data_of, described
from ..runs.run import Run
from ..utils.run_files import BEST, CHECKPOINT, CONFIG, CURVES, GRIDS, METRICS, PICTURE, VERSIONS


class Training(Protocol):
    def snapshot(self) -> Run: ...


RunLike = Run | Training | str | PathLike[str]


class Default(Enum):
    """None cannot stand for a run's own data, since it means the demo digits."""

    OWN_DATA = "the run's own data"

    def __repr__(self) -> str:
        return f"<{self.value}>"


OWN_DATA = Default.OWN_DATA
Data = Source | Reading | Default


def data_for(
    runs: Sequence[Run], data: Data, labels: GivenLabels | None, progress: bool = False
) -> tuple[Reading, GivenLabels | None]:
    """The given data and labels, or by default what all these runs were trained on."""
    if not isinstance(data, Default):
        return Reading.of(data, progress), labels
    reading = data_of(runs[0], progress)
    if labels is None:
        labels = next((run.labels for run in runs if run.labels), None)
    # Runs on the same data have different digests where their sizes differ, or where only some are conditional.
    first_by_digest = {run.data_digest: run for run in reversed(runs)}
    if not all(_are_alike(data_of(run), reading) for run in first_by_digest.values() if run is not runs[0]):
        raise DataError("the runs were trained on different data; say which to judge them on with data (--data)")
    for run in first_by_digest.values():
        if not run.reading and _has_changed(reading, labels, run):
            raise DataError(
                f"{name_of(reading.source)} has changed since {run.folder} was trained on it"
                f"{', or its labels have' * bool(run.classes)}; to use it as it is now, give it as data (--data)"
            )
    return reading, labels


def real_samples(reading: Reading, run: Run) -> Tensor:
    """All of them, in the run's shape."""
    return load_samples(reading, run.spec.shape, any_numbers=len(run.spec.own_networks) == 2, converts=True)


def labels_for(reading: Reading, given: GivenLabels | None) -> Labels:
    """The labels on which a conditional run is judged."""
    labels = load_labels(reading) if given is None else as_labels(given)
    if labels is None:
        raise DataError("a conditional run is judged on labelled data, and these bring no labels; give labels=")
    return labels


def _has_changed(reading: Reading, given: GivenLabels | None, run: Run) -> bool:
    """A conditional run's digest covers its labels, which were given by hand if the data have none to use."""
    labels = None
    if run.classes:
        with suppress(DataError):
            labels = load_labels(reading)
        if labels is None and given is not None:
            labels = as_labels(given)
        if labels is None:
            return False
    return Samples(real_samples(reading, run), labels).digest != run.data_digest


def _are_alike(first: Reading, second: Reading) -> bool:
    if described(first) is None:
        return first.source is second.source
    return described(first) == described(second)


def as_run(run: RunLike, device: str | torch.device | None = None) -> Run:
    if isinstance(run, str | PathLike):
        return load(run, device=device)
    return run if isinstance(run, Run) else run.snapshot()


def is_run_folder(folder: Path) -> bool:
    """It is one even if its checkpoint has gone."""
    found = {name for name in (CHECKPOINT, BEST, CONFIG, VERSIONS, METRICS, CURVES) if (folder / name).is_file()}
    return CHECKPOINT in found or len(found) > 1


def runs_under(folder: Path) -> list[Path]:
    """The runs in a variant's folder or a sweep's."""
    seeds = [*folder.glob("seed-*"), *folder.glob("*/seed-*")]
    return sorted(filter(is_run_folder, seeds), key=lambda path: (path.parent, len(path.name), path.name))


def is_run(subject: Any) -> bool:
    """Whether it is a run and not a set of images. The plots and grids that training leaves behind are neither."""
    if not isinstance(subject, str | PathLike):
        return isinstance(subject, Run) or hasattr(subject, "snapshot")
    path = Path(subject).expanduser().resolve()
    if path.suffix == ".safetensors" or is_run_folder(path):
        return True
    if path.name in (GRIDS, PICTURE, CURVES) and is_run_folder(path.parent):
        raise RunError(f"{subject} holds a run's grids or plots, not samples; to score the run, give {path.parent}")
    if inside := runs_under(path) or sorted(filter(is_run_folder, path.glob("*/"))):
        raise RunError(f"{subject} holds runs; give one of them, such as {inside[0]}, or a folder of images alone")
    return False
