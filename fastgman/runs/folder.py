"""A run's folder, and adding to it without ever replacing other work."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from ..architecture import Architecture
from ..data.samples import is_image_shape
from ..errors import RunError
from ..run_files import BEST, CHECKPOINT, CONFIG, CURVES, EVALUATIONS, GRIDS, KEPT, METRICS, PICTURE, VERSIONS
from ..state import STEP, State, initial_state
from ..version import installed_versions
from .checkpoint import Checkpoint, misfit, read_checkpoint, write_checkpoint
from .evaluations import Scorer, Scores, distance_in, read_evaluations, write_evaluations
from .files import replacing, writing
from .metrics import Metrics
from .pictures import GRID_IMAGES, write_grid
from .run import Run


class RunFolder:
    """The folder of one run: one config on one set of data."""

    def __init__(
        self,
        path: str | PathLike[str],
        architecture: Architecture,
        data_digest: str,
        device: torch.device,
        tensorboard: bool,
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        self.metrics = Metrics(self.path, tensorboard)
        self.steps: int | None = None  # of this run's checkpoint, once there is one
        self._shown: int | None = None  # the step of the last pictures that this trainer wrote
        self.seconds = 0.0  # spent in training steps
        self._file, self._architecture, self._device = self.path / CHECKPOINT, architecture, device
        self._data_digest, self._begun = data_digest, False
        with writing(self.path):
            self._known = self._stamp()

    def saved_state(self) -> State | None:
        """The state to resume from, if there is one. Another run, or other files under a run's names, are refused."""
        if self._known is None:
            names = (CONFIG, VERSIONS, METRICS, CURVES, PICTURE, GRIDS, KEPT, EVALUATIONS, BEST)
            if taken := [name for name in names if (self.path / name).exists()]:
                found = f"{self.path} has no checkpoint, yet holds {', '.join(taken)}"
                raise RunError(f"{found}; choose a new folder{self._way_back()}")
            return None
        try:
            saved = read_checkpoint(self._file)
        except RunError as error:
            raise RunError(f"{error}{self._way_back()}") from error
        if int(saved.state[STEP]) == 0:  # a start that failed, and leaves nothing to keep
            return None
        if differences := self._differences(saved):
            raise RunError(f"{self.path} holds another run: {'; '.join(differences)}. Match it, or choose a new folder")
        self.steps, self.seconds = int(saved.state[STEP]), saved.seconds
        return saved.state

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other trainers out while saving is possible."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock = FileLock(self.path / ".lock").acquire(timeout=0)
            except Timeout:
                raise RunError(f"another trainer is writing to {self.path}") from None
        with lock:
            if self._stamp() not in (self._known, None):
                raise RunError(f"another trainer has saved to {self.path} since this one opened it")
            if not self._begun:
                self._begin()
            yield

    def save(self, state: State, keep: bool, scorer: Scorer | None, pictures: bool) -> None:
        """Call only while the folder is held. With `keep`, a copy of the checkpoint outlasts later ones."""
        run = self._run_of(state)
        name = f"step-{run.steps:07d}"
        if keep:
            write_checkpoint(self._checkpoint(state), self.path / KEPT / f"{name}.safetensors")
        try:
            if scorer:  # before the checkpoint, so that a run killed in between scores this step again
                self._evaluate(run, scorer)
        finally:
            if self.steps != run.steps or not self._stamp():
                self._write_latest(state)
            if pictures and self._shown != run.steps:
                self._write_pictures(run, name)

    def _write_pictures(self, run: Run, name: str) -> None:
        if self._architecture.pixels and is_image_shape(self._architecture.shape):
            samples = run.sample(GRID_IMAGES, seed=0)
            for path in (self.path / GRIDS / f"{name}.png", self.path / PICTURE):
                write_grid(samples, path)
        self.metrics.plot()
        self._shown = run.steps

    def _evaluate(self, run: Run, scorer: Scorer) -> None:
        def row_of(run: Run, seconds: float) -> Scores:
            return {"step": run.steps, "seconds": round(seconds, 3), **scorer.score(run), "scorer": identity}

        rows, identity = read_evaluations(self.path / EVALUATIONS), scorer.identity(run)
        alike = [row for row in rows if row["scorer"] == identity]
        if any(row["step"] == run.steps for row in alike):
            return
        if rows and not alike and (self.path / BEST).exists():  # the best so far must be judged by the new measure
            best = read_checkpoint(self.path / BEST)
            if int(best.state[STEP]) != run.steps:
                alike.append(row_of(self._run_of(best.state), best.seconds))
                rows += alike
        row = row_of(run, self.seconds)
        if all(row[distance_in(row)] < other[distance_in(row)] for other in alike):
            write_checkpoint(self._checkpoint(run.state), self.path / BEST)
        write_evaluations([*rows, row], self.path / EVALUATIONS)

    def _run_of(self, state: State) -> Run:
        return Run(self._architecture, state, self._device, self._data_digest)

    def _begin(self) -> None:
        if self.steps is None:
            self._write_latest(initial_state(self._architecture))  # first, since it marks the other files as a run's
        device = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else platform.machine()
        self._write_json(CONFIG, asdict(self._architecture.config))
        self._write_json(VERSIONS, installed_versions() | {"device": device})
        self.metrics.rewind(self.steps or 0)
        if rows := read_evaluations(self.path / EVALUATIONS):
            write_evaluations([row for row in rows if row["step"] <= (self.steps or -1)], self.path / EVALUATIONS)
        self._begun = True

    def _write_latest(self, state: State) -> None:
        write_checkpoint(self._checkpoint(state), self._file)
        self._known, self.steps = self._stamp(), int(state[STEP])

    def _write_json(self, name: str, contents: dict[str, Any]) -> None:
        with replacing(self.path / name) as file:
            file.write(json.dumps(contents, indent=2).encode() + b"\n")

    def _checkpoint(self, state: State) -> Checkpoint:
        return Checkpoint(self._architecture, self._data_digest, state, self.seconds)

    def _differences(self, saved: Checkpoint) -> list[str]:
        theirs, ours = asdict(saved.architecture.config), asdict(self._architecture.config)
        del ours["image_size"]  # None and the side that it leads to are the same, and the data's digest covers it
        differences = [f"{k} is {theirs[k]!r} there and {ours[k]!r} here" for k in ours if theirs[k] != ours[k]]
        if saved.data_digest != self._data_digest:
            differences.append("it was trained on other data")
        own = [" and ".join(each.own_networks) or "none" for each in (saved.architecture, self._architecture)]
        if own[0] != own[1]:
            differences.append(f"the own networks are {own[0]} there and {own[1]} here")
        if not differences and (difference := misfit(saved.state, self._architecture)):
            differences.append(difference)
        return differences

    def _way_back(self) -> str:
        kept = max((self.path / KEPT).glob("step-*.safetensors"), default=None)
        return f". To go on from an earlier step, copy {kept} to {self._file}" if kept else ""

    def _stamp(self) -> tuple[int, int] | None:
        """Changes whenever the checkpoint is replaced."""
        status = self._file.stat() if self._file.exists() else None
        return status and (status.st_ino, status.st_mtime_ns)
