"""Watching a run's steps and saving it, without holding the device up."""

from collections import deque
from time import monotonic
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.samples import Samples
from ..errors import DivergenceError
from ..method.stats import Stats
from ..models.spec import RunSpec
from ..models.state import Backend, State
from ..runs.folder import RunFolder
from ..runs.run import Run
from ..utils.devices import end_of_queue, side_stream
from .health import CollapseWatch, SaturationWatch, check_state, check_stats
from .pace import Pause

_ROWS_IN_A_BLOCK = 1024
# Writing moves to the background once it is worth a process: after so many steps on a GPU, or in one stretch.
_GPU_STEPS, _QUICK_STRETCH = 100, 256


class _Look(NamedTuple):
    """What a pause has asked the device for. The tensors are on the host, and hold nothing until `arrival`."""

    pause: Pause
    rows: Tensor | None  # [steps, the length of Stats]
    state: State | None
    arrival: torch.cuda.Event | None  # None on a CPU


class Recorder:
    """A pause queues copies to the host behind the steps so far, and works on those of the pause before.

    The device then always has a stretch of steps ahead of it. All torch calls are made on the training thread.
    """

    def __init__(
        self,
        spec: RunSpec,
        backend: Backend,
        samples: Samples,
        folder: RunFolder | None,
        device: torch.device,
        steps: int,
        warns: bool,
    ) -> None:
        self._spec, self._backend, self._samples, self._device = spec, backend, samples, device
        self._saturation, self._collapse = SaturationWatch(), CollapseWatch(samples)
        self.folder, self._warns = folder, warns
        self.reviewed = self._first_step = steps  # the last step whose stats have been checked
        self.latest: Stats | None = None  # that step's, on the CPU
        self._rows: list[Tensor] = []
        self._blocks: list[Tensor] = []
        self._looks: deque[_Look] = deque()
        self._diverged: DivergenceError | None = None

    def note(self, row: Tensor) -> None:
        """Keep a step's stats, on the device."""
        self._rows.append(row)
        if len(self._rows) == _ROWS_IN_A_BLOCK:
            self._stack()

    def offer(self, row: Tensor) -> None:
        """Note a step whose stats the caller also gets. With no file to write, nothing needs to be kept."""
        if self.folder or self._rows or self._blocks or self._looks:
            self.note(row.clone())
        else:
            self.reviewed += 1

    def count_time_since(self, started: float) -> None:
        """Add to the run's seconds of training."""
        if self.folder:
            self.folder.seconds += monotonic() - started

    def review(self, pause: Pause) -> None:
        """Check and log the steps noted so far, and do what the pause is for. A diverged run stays refused."""
        if self._diverged:
            raise self._diverged
        self._stack()
        rows = torch.cat(self._blocks).to("cpu", non_blocking=True) if self._blocks else None
        state = self._backend.state(wait=False) if pause.saves or pause.scorer else None
        arrival = end_of_queue(self._device)
        self._blocks = []
        self._looks.append(_Look(pause, rows, state, arrival))
        while len(self._looks) > (0 if pause.waits or arrival is None else 1):
            try:
                self._finish_look()
            except DivergenceError as error:
                self._diverged = error
                if self.folder and (kept := self.folder.saved_steps()):
                    error.advice += f" The checkpoint of step {kept:,} is kept."
                raise

    def _stack(self) -> None:
        if self._rows:
            self._blocks.append(torch.stack(self._rows))
            self._rows = []

    def _finish_look(self) -> None:
        if arrival := self._looks[0].arrival:
            started = monotonic()
            arrival.synchronize()
            self.count_time_since(started)
        pause, rows, state, _ = self._looks.popleft()
        if arrival:  # A GPU copies into pinned memory, and freeing that on the writer's thread would call CUDA.
            rows = None if rows is None else rows.clone()
            state = state and {name: tensor.clone() for name, tensor in state.items()}
        if rows is not None:
            self._take_stats(rows, pause)
        if state is not None:
            self._take_state(state, pause)

    def _take_stats(self, rows: Tensor, pause: Pause) -> None:
        first = self.reviewed + 1
        try:
            check_stats(first, Stats.unpacked(rows))
        except DivergenceError as error:
            self._log(rows[: error.step - first])
            raise
        on_gpu = self._device.type == "cuda" and self.reviewed - self._first_step >= _GPU_STEPS
        if self.folder and pause.goes_on and (on_gpu or len(rows) >= _QUICK_STRETCH):
            self.folder.write_in_background()
        self._log(rows)
        if self._warns:
            self._saturation.see(first, Stats.unpacked(rows))

    def _log(self, rows: Tensor) -> None:
        if not len(rows):
            return
        steps = np.arange(1, len(rows) + 1) + self.reviewed
        self.reviewed, self.latest = int(steps[-1]), Stats.unpacked(rows[-1].clone())
        if self.folder:
            columns = {name: field.numpy() for name, field in Stats.unpacked(rows)._asdict().items()}
            self.folder.log({"step": steps} | columns)

    def _take_state(self, state: State, pause: Pause) -> None:
        check_state(state, self.reviewed)
        # torch's ops need no compiling, and give the same picture in every run.
        run = Run(self._spec, state, self._device, self._samples.digest if self.folder else "", backend="torch")
        if self.folder:
            self.folder.save(run, pause.keeps)
            if pause.scorer:
                self.folder.score(run, pause.scorer)
        if pause.saves:
            with side_stream(self._device):  # Sampling waits for its own stream, and not for the steps in the queue.
                if self.folder:
                    self.folder.draw(run)
                if self._warns:
                    self._collapse.see(run)
