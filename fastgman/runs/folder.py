"""A run's folder: opening it, and adding to it without ever replacing another run's work."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from ..architecture import Architecture
from ..data.arrays import CHANNELS
from ..devices import choose_device
from ..errors import RunError
from ..own_modules import private_copies
from ..state import State
from .checkpoint import Checkpoint, digest_of, misfit, read_checkpoint, write_checkpoint
from .files import replacing
from .pictures import GRID_IMAGES, write_grid
from .run import Run

CHECKPOINT, PICTURE = "checkpoint.safetensors", "samples.png"


def load(
    path: str | PathLike[str],
    *,
    generator: nn.Module | None = None,
    discriminators: Iterable[nn.Module] | None = None,
    device: str | torch.device | None = None,
) -> Run:
    """Open a run from its folder or its checkpoint file. It samples on `device`: by default CUDA when present.

    A checkpoint holds no code, so a run's own networks are handed in again. Copies of them get the saved weights.
    """
    path = Path(path).expanduser()
    file = path / CHECKPOINT if path.is_dir() else path
    if not file.exists():
        raise RunError(f"there is no run at {path}: {file} does not exist")
    architecture, _, state = read_checkpoint(file)
    copies = zip(("generator", "discriminators"), private_copies(generator, discriminators), strict=True)
    given: dict[str, Any] = {name: network for name, network in copies if network is not None}
    for name in given.keys() - architecture.own_networks.keys():
        raise RunError(f"{path} was trained with the built-in {name}; open it without {name}=")
    architecture = replace(architecture, **given)
    if given and (difference := misfit(state, architecture)):
        raise RunError(f"{path} was trained with other networks: {difference}")
    return Run(architecture, state, choose_device(device))


class RunFolder:
    """The folder of one run: one config on one set of images."""

    def __init__(self, path: str | PathLike[str], architecture: Architecture, images: Tensor) -> None:
        self.path = Path(path).expanduser()
        self._file, self._architecture, self._data_digest = self.path / CHECKPOINT, architecture, digest_of(images)
        self._known = self._stamp()

    def saved_state(self) -> State | None:
        """The state to resume from, if there is one. A checkpoint of other settings or other images is refused."""
        if self._known is None:
            return None
        saved = read_checkpoint(self._file)
        theirs, ours = asdict(saved.architecture.config), asdict(self._architecture.config)
        differences = [
            f"{key} is {theirs[key]!r} there and {ours[key]!r} here" for key in ours if theirs[key] != ours[key]
        ]
        if saved.data_digest != self._data_digest:
            differences.append("it was trained on other data")
        own = [" and ".join(each.own_networks) or "none" for each in (saved.architecture, self._architecture)]
        if own[0] != own[1]:
            differences.append(f"the own networks are {own[0]} there and {own[1]} here")
        if not differences and (difference := misfit(saved.state, self._architecture)):
            differences.append(difference)
        if differences:
            raise RunError(f"{self.path} holds another run: {'; '.join(differences)}. Match it, or choose a new folder")
        return saved.state

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other trainers out while saving is possible."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise RunError(f"another trainer is writing to {self.path}") from None
        except OSError as error:
            raise RunError(f"{self.path} cannot be written: {error}") from error
        with lock:
            if self._stamp() not in (self._known, None):
                raise RunError(f"another trainer has saved to {self.path} since this one opened it")
            yield

    def save(self, state: State, run: Run) -> None:
        """Call only while the folder is held."""
        write_checkpoint(Checkpoint(self._architecture, self._data_digest, state), self._file)
        self._known = self._stamp()
        with replacing(self.path / "config.json") as file:
            file.write(json.dumps(asdict(self._architecture.config), indent=2).encode() + b"\n")
        shape = self._architecture.shape
        if self._architecture.pixels and len(shape) == 3 and shape[0] in CHANNELS:
            samples = run.sample(GRID_IMAGES, seed=0)
            write_grid(samples, self.path / "samples" / f"step-{run.steps:07d}.png")
            write_grid(samples, self.path / PICTURE)

    def _stamp(self) -> tuple[int, int] | None:
        """Changes whenever the checkpoint is replaced."""
        status = self._file.stat() if self._file.exists() else None
        return status and (status.st_ino, status.st_mtime_ns)
