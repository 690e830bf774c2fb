"""Watching a run's steps without holding them up, and saving it."""

import torch
from torch import Tensor

from ..method.stats import Stats
from ..models.state import Backend
from ..runs.evaluations import Scorer
from ..runs.folder import RunFolder
from .health import DivergenceError, SaturationWatch, check_state, check_stats

_ROWS_IN_A_BLOCK = 1024


class Recorder:
    """Stats stay on the device until `review`, so that noting a step never waits for it."""

    def __init__(self, backend: Backend, folder: RunFolder | None, steps: int) -> None:
        self._backend, self.folder, self._saturation = backend, folder, SaturationWatch()
        self._reviewed = steps
        self._rows: list[Tensor] = []
        self._blocks: list[Tensor] = []

    def note(self, row: Tensor) -> None:
        self._rows.append(row)
        if len(self._rows) == _ROWS_IN_A_BLOCK:
            self._stack()

    def offer(self, row: Tensor) -> None:
        """Note a step whose stats the caller also gets. With no file to write, nothing needs to be kept."""
        if self.folder or self._blocks:
            self.note(row.clone())
        else:
            self._reviewed += 1

    def review(self) -> Stats | None:
        """Check and log the steps noted since the last review, and return the last one's stats."""
        self._stack()
        if not self._blocks:
            return None
        table, first = torch.cat(self._blocks).cpu(), self._reviewed + 1
        try:
            check_stats(first, Stats.unpacked(table))
        except DivergenceError as error:
            self._log(table[: error.step - first])
            raise self._with_advice(error) from None
        self._log(table)
        return Stats.unpacked(table[-1])

    def save(self, keep: bool = False, scorer: Scorer | None = None, pictures: bool = True) -> None:
        """Call only while the folder is held. Without a folder it still checks the weights."""
        self.review()
        state = self._backend.state()
        try:
            check_state(state, self._reviewed)
        except DivergenceError as error:
            raise self._with_advice(error) from None
        if self.folder:
            self.folder.save(state, keep, scorer, pictures)

    def _stack(self) -> None:
        if self._rows:
            self._blocks.append(torch.stack(self._rows))
            self._rows = []

    def _log(self, good: Tensor) -> None:
        """Log the first pending steps, and keep any others, so that a diverged run stays refused."""
        stats, first = Stats.unpacked(good), self._reviewed + 1
        if self.folder:
            self.folder.metrics.append(first, stats)
        self._blocks = [rest] if len(rest := torch.cat(self._blocks)[len(good) :]) else []
        self._reviewed += len(good)
        self._saturation.see(first, stats)

    def _with_advice(self, error: DivergenceError) -> DivergenceError:
        if self.folder and self.folder.steps:
            error.advice += f" The checkpoint of step {self.folder.steps:,} is kept."
        return error
