"""A run's folder, and adding to it without ever replacing other work."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..data.samples import Samples
from ..engine.dispatch.plan import Plan
from ..errors import RunError
from ..models.spec import RunSpec
from ..models.state import STEP, State
from ..utils.background import Background
from ..utils.devices import device_name
from ..utils.files import replacing, writing
from ..utils.locks import file_lock
from ..utils.run_files import (
    BEST,
    CHECKPOINT,
    CONFIG,
    CURVES,
    EVALUATIONS,
    GRIDS,
    KEPT,
    METRICS,
    PICTURE,
    RECIPE,
    VERSIONS,
)
from ..utils.version import installed_versions
from .checkpoint import Checkpoint, read_checkpoint, stated_checksum, write_checkpoint
from .curves import Columns, picture_of, score_panels
from .evaluations import Scorer, Scores, add_evaluation, distance_in, read_evaluations, write_evaluations
from .metrics import Metrics
from .pictures import png_bytes
from .preview import preview
from .recipe import Recipe, read_recipe
from .resuming import differences, way_back
from .run import Run

_NAMES = (CONFIG, VERSIONS, RECIPE, METRICS, CURVES, PICTURE, GRIDS, KEPT, EVALUATIONS, BEST)
# By these keys a run's own JSON files are told from others, beside which a checkpoint may have been copied.
_KEYS = {CONFIG: "discriminators", VERSIONS: "fastgman", EVALUATIONS: "scorer", METRICS: "aggregate"}


class RunFolder:
    """The folder of one run: one config on one set of data.

    Its public methods are for the training thread. They leave the writing to jobs, which may run on another.
    """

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
        self.seconds = 0.0  # spent in training steps
        self._file, self._spec, self._samples = self.path / CHECKPOINT, spec, samples
        self._device, self._plan = device, plan
        self._background = Background()
        self._metrics = Metrics(self.path, tensorboard, self._background)
        self._recipe: Recipe = {"data_sha256": samples.digest}
        self._written_recipe: Recipe | None = None
        self._scores: list[Scores] = []
        self._first_state: State | None = None  # a new run's, until it has been written
        self._steps: int | None = None  # of this run's checkpoint, once there is one
        self._shown: int | None = None  # the step that the pictures show
        self._begun = self._held = False
        self._known = self._stamp()

    @property
    def latest_score(self) -> tuple[str, float] | None:
        """The name of the distance, and its last value."""
        return (name := distance_in(self._scores[-1]), self._scores[-1][name]) if self._scores else None

    def saved(self, init_from: str | None, as_saved: bool) -> Checkpoint | None:
        """The checkpoint to resume from, if any. Another run, or other files under a run's names, are refused."""
        self._check_names()
        if self._known is None:
            return None
        try:
            saved = read_checkpoint(self._file)
        except RunError as error:
            raise RunError(f"{error}{way_back(self.path)}") from error
        recipe = read_recipe(self.path)
        unlike = differences(saved, self._spec, self._samples.digest)
        # A run that was stopped before its first save begins again. Only the weights of its `init_from` would be lost.
        keeps_first_weights = as_saved and recipe.get("init_from") and not init_from and not unlike
        if int(saved.state[STEP]) == 0 and not keeps_first_weights:
            return None
        if init_from and recipe.get("init_from") != init_from:
            unlike.append(f"it did not start from {init_from}")
        if unlike:
            if not recipe and saved.data_digest != self._samples.digest:
                unlike.append("if these are its data, see Upgrading in CHANGELOG.md: 0.3.0 reads some files otherwise")
            raise RunError(
                f"{self.path} holds another run: {'; '.join(unlike)}. Choose a new folder, or go on with that run on "
                f"its own data: `fastgman resume {self.path}`, or Trainer(data, None, out)"
            )
        self._steps, self.seconds, self._recipe = int(saved.state[STEP]), saved.seconds, recipe | self._recipe
        return saved

    def start_with(self, state: State) -> None:
        """A new run's first state is written before anything else, since it marks the other files as a run's."""
        self._first_state = state

    def remember(self, **entries: Any) -> None:
        """Add to the recipe, which is written at the start and with the next checkpoint."""
        self._recipe = self._recipe | entries

    def saved_steps(self) -> int | None:
        """The step of the checkpoint, once all writing has ended."""
        with suppress(RunError):
            self._background.wait()
        return self._steps

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other trainers out while saving is possible. Everything has been written when this ends."""
        with ExitStack() as stack:
            if not self._held:  # a callback may save inside `fit`
                stack.enter_context(self._opened())
            yield
            self._background.wait()

    def write_in_background(self) -> None:
        """For as long as the folder is held."""
        self._background.start("matplotlib.figure")

    def log(self, columns: Columns) -> None:
        """Add the metrics of consecutive steps."""
        self._background.submit(self._metrics.append, columns)

    def save(self, run: Run, keep: bool) -> None:
        """With `keep`, a copy of the checkpoint outlasts later ones."""
        self._background.wait(self._write_checkpoints)  # so that states do not pile up behind a slow disk
        self._background.submit(self._write_checkpoints, self._checkpoint(run.state), keep)

    def score(self, run: Run, scorer: Scorer) -> None:
        """Its checkpoint reaches the disk first, since scoring may take longer than a stopped process is given."""
        self._background.wait()
        add_evaluation(self.path, run, self._checkpoint(run.state), scorer)
        scores = read_evaluations(self.path / EVALUATIONS)
        if scores != self._scores:
            self._scores, self._shown = scores, None

    def draw(self, run: Run) -> None:
        """The grid of samples, and the curves."""
        if self._shown != run.steps:
            picture = preview(run, self._samples)  # first, so that the training thread has the cores to itself
            self._background.submit(self._write_curves)
            self._background.submit(self._write_grid, picture, run.steps)

    @contextmanager
    def _opened(self) -> Iterator[None]:
        with writing(self.path):
            try:
                lock = file_lock(self.path / ".lock", wait_seconds=0)
            except TimeoutError:
                raise RunError(f"another trainer is writing to {self.path}") from None
        with lock, ExitStack() as undo:
            self._check_unchanged()
            if not self._begun:
                self._begin()
            self._metrics.open()
            undo.callback(self._metrics.close)
            undo.callback(self._background.close)
            self._held = True
            undo.callback(setattr, self, "_held", False)
            yield

    def _begin(self) -> None:
        self._check_names()  # again, since files may have come in the meantime
        if self._first_state is not None:
            self._write_latest(self._checkpoint(self._first_state))
            self._first_state = None
        self._write_recipe()
        self._write_json(CONFIG, asdict(self._spec.config))
        self._write_json(VERSIONS, installed_versions() | {"device": device_name(self._device)})
        self._metrics.rewind(self._steps or 0)
        if rows := read_evaluations(self.path / EVALUATIONS):
            self._scores = [row for row in rows if row["step"] <= (self._steps or -1)]
            write_evaluations(self._scores, self.path / EVALUATIONS)
        with suppress(OSError):
            latest, of_this_step = (self.path / name for name in (PICTURE, _grid_name(self._steps or 0)))
            if self._steps and (self.path / CURVES).exists() and latest.read_bytes() == of_this_step.read_bytes():
                self._shown = self._steps
        self._begun = True

    def _check_names(self) -> None:
        if self._known is None:
            if taken := [name for name in _NAMES if os.path.lexists(self.path / name)]:
                found = f"{self.path} has no checkpoint, yet holds {', '.join(taken)}"
                raise RunError(f"{found}; choose a new folder{way_back(self.path)}")
            return
        for name, key in _KEYS.items():
            with writing(self.path / name), suppress(FileNotFoundError), (self.path / name).open("rb") as file:
                start = file.read(2**20)
                cut_short = name == METRICS and b'{"step":1,'.startswith(start[:10]) and b"\n" not in start
                if start and f'"{key}":'.encode() not in start and not cut_short:
                    raise RunError(f"{self.path / name} is not a file that fastgman wrote; move it away")

    def _check_unchanged(self) -> None:
        if self._stamp() not in (self._known, None):
            raise RunError(f"another trainer has saved to {self.path} since this one opened it")

    def _write_checkpoints(self, checkpoint: Checkpoint, keep: bool) -> None:
        self._metrics.flush()  # A checkpoint is never ahead of the metrics.
        steps = int(checkpoint.state[STEP])
        if keep:
            write_checkpoint(checkpoint, self.path / KEPT / f"step-{steps:07d}.safetensors")
        if self._steps != steps or not self._stamp():
            self._write_latest(checkpoint)
        self._write_recipe()

    def _write_recipe(self) -> None:
        if (recipe := self._recipe) is not self._written_recipe:
            self._write_json(RECIPE, recipe)
            self._written_recipe = recipe

    def _write_latest(self, checkpoint: Checkpoint) -> None:
        self._check_unchanged()  # A disk without locks has no other guard.
        write_checkpoint(checkpoint, self._file)
        self._known, self._steps = self._stamp(), int(checkpoint.state[STEP])

    def _write_curves(self) -> None:
        panels = self._metrics.curves.panels()
        if scores := self._scores:
            alike = [row for row in scores if row["scorer"] == scores[-1]["scorer"]]
            panels += score_panels(alike, distance_in(scores[-1]))
        if panels:
            self._write(CURVES, self._background.compute(picture_of, panels))

    def _write_grid(self, picture: Image.Image | None, steps: int) -> None:
        if picture:
            contents = png_bytes(picture)
            self._write(_grid_name(steps), contents)
            self._write(PICTURE, contents)
        self._shown = steps

    def _write_json(self, name: str, contents: dict[str, Any]) -> None:
        self._write(name, json.dumps(contents, indent=2).encode() + b"\n")

    def _write(self, name: str, contents: bytes) -> None:
        with replacing(self.path / name) as file:
            file.write(contents)

    def _checkpoint(self, state: State) -> Checkpoint:
        plan = self._plan.record() if self._plan else None
        return Checkpoint(self._spec, self._samples.digest, state, self.seconds, plan)

    def _stamp(self) -> str | None:
        """It tells checkpoints apart by their contents. `touch`, backups and network disks change times and inodes."""
        with writing(self._file):
            return stated_checksum(self._file) if self._file.exists() else None


def _grid_name(steps: int) -> str:
    return f"{GRIDS}/step-{steps:07d}.png"
