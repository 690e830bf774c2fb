"""What users hand in to be judged: runs in their several forms, or sets of images."""

from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import torch

from ..errors import RunError
from ..runs.loading import load
from ..runs.run import Run
from ..utils.run_files import BEST, CHECKPOINT, CONFIG, CURVES, GRIDS, METRICS, PICTURE, VERSIONS


class Training(Protocol):
    def snapshot(self) -> Run: ...


RunLike = Run | Training | str | PathLike[str]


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
