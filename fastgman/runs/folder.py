"""A run's folder, and adding to it without ever replacing other work."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ..data.samples import Samples
from ..distributed.group import Group
from ..engine.dispatch.plan import Plan
from ..errors import RunError
from ..models.spec import RunSpec
from ..models.state import STEP, State, initial_state
from ..utils.devices import device_name
from ..utils.files import replacing, writing
from ..utils.locks import file_lock
from ..utils.run_files import BEST, CHECKPOINT, CONFIG, CURVES, EVALUATIONS, GRIDS, KEPT, METRICS, PICTURE, VERSIONS
from ..utils.version import installed_versions
from .checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from .evaluations import Scorer, add_evaluation, read_evaluations, write_evaluations
from .metrics import Metrics
from .pictures import png_bytes
from .preview import preview
from .resuming import differences
from .run import Run


class RunFolder:
    """The folder of one run: one config on one set of data."""

    def __init__(
        self,
        path: str | PathLike[str],
        spec: RunSpec,
        samples: Samples,
        device: torch.device,
        plan: Plan | None,
        tensorboard: bool,
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        self.metrics = Metrics(self.path, tensorboard)
        self.steps: int | None = None  # of this run's checkpoint, once there is one
        self._shown: int | None = None  # the step of the last pictures that this trainer wrote
        self.seconds = 0.0  # spent in training steps
        self._file, self._spec, self._device = self.path / CHECKPOINT, spec, device
        self._samples, self._data_digest, self._plan, self._begun = samples, samples.digest, plan, False
        with writing(self.path):
            self._known = self._stamp()

    def saved(self) -> Checkpoint | None:
        """The checkpoint to resume from, if any. Another run, or other files under a run's names, are refused."""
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
        if unlike := differences(saved, self._spec, self._data_digest):
            raise RunError(f"{self.path} holds another run: {'; '.join(unlike)}. Match it, or choose a new folder")
        self.steps, self.seconds = int(saved.state[STEP]), saved.seconds
        return saved

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other trainers out while saving is possible."""
        with writing(self.path):
            try:
                lock = file_lock(self.path / ".lock", wait_seconds=0)
            except TimeoutError:
                raise RunError(f"another trainer is writing to {self.path}") from None
        with lock:
            if self._stamp() not in (self._known, None):
                raise RunError(f"another trainer has saved to {self.path} since this one opened it")
            if not self._begun:
                self._begin()
            yield

    def save(self, state: State, keep: bool, scorer: Scorer | None, pictures: bool) -> None:
        """Call only while the folder is held. With `keep`, a copy of the checkpoint outlasts later ones."""
        run = Run(self._spec, state, self._device, self._data_digest, backend="torch")
        name = f"step-{run.steps:07d}"
        if keep:
            write_checkpoint(self._checkpoint(state), self.path / KEPT / f"{name}.safetensors")
        try:
            if scorer:  # before the checkpoint, so that a run killed in between scores this step again
                add_evaluation(self.path, run, self._checkpoint(state), scorer)
        finally:
            if self.steps != run.steps or not self._stamp():
                self._write_latest(state)
            if pictures and self._shown != run.steps:
                self._write_pictures(run, name)

    def _write_pictures(self, run: Run, name: str) -> None:
        if picture := preview(run, self._samples):
            contents = png_bytes(picture)
            for path in (self.path / GRIDS / f"{name}.png", self.path / PICTURE):
                with replacing(path) as file:
                    file.write(contents)
        self.metrics.plot()
        self._shown = run.steps

    def _begin(self) -> None:
        if self.steps is None:
            self._write_latest(initial_state(self._spec))  # first, since it marks the other files as a run's
        self._write_json(CONFIG, asdict(self._spec.config))
        self._write_json(VERSIONS, installed_versions() | {"device": device_name(self._device)})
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
        plan = self._plan.record() if self._plan else None
        return Checkpoint(self._spec, self._data_digest, state, self.seconds, plan)

    def _way_back(self) -> str:
        kept = max((self.path / KEPT).glob("step-*.safetensors"), default=None)
        return f". To go on from an earlier step, copy {kept} to {self._file}" if kept else ""

    def _stamp(self) -> tuple[int, int] | None:
        """Changes whenever the checkpoint is replaced."""
        status = self._file.stat() if self._file.exists() else None
        return status and (status.st_ino, status.st_mtime_ns)


def starting_state(folder: RunFolder | None, spec: RunSpec, plan: Plan | None, group: Group) -> State:
    """The state from which every rank starts: that in rank 0's folder, or else a new one."""
    with group.together():
        saved = folder.saved() if folder else None
    state, record = group.broadcast((saved.state, saved.plan) if saved else (initial_state(spec), None))
    if plan:
        plan.follow(record or {})
        plan.of_all_ranks = group.all_gather
    return state
