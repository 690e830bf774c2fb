"""The public face of training."""

import sys
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from os import PathLike
from time import monotonic
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..config.rules import FLAG, one_of
from ..config.settings import BACKENDS, TRAINING_COUNT, Config
from ..data.feeds import feed_for
from ..data.images import Reading
from ..data.labels import GivenLabels, load_labels
from ..data.sources import Source
from ..distributed.group import Group
from ..engine.dispatch.plan import plan_for
from ..engine.step import Engine
from ..errors import RunError, SettingError
from ..evaluation.quality import Evaluator
from ..method.stats import Stats
from ..models.state import AVERAGE, DRAWN, GENERATOR, STEP, Backend, Batch
from ..ops import Ops
from ..ops.random import key_of
from ..reference import Reference
from ..runs.folder import RunFolder
from ..runs.recipe import described
from ..runs.resuming import has_checkpoint
from ..runs.run import Run
from ..utils.devices import deterministic_mode, seeded
from .agreement import agreed_options, check_same_config, check_same_data
from .assembly import assemble, own_batch
from .callbacks import Callback
from .health import explaining_exhaustion
from .pace import FitOptions, Pace, Pause
from .progress import ProgressBar
from .recorder import Recorder
from .signals import deferred_stop
from .starting import checked_source, default_config, starting_state


class Trainer:
    """Trains one run.

    Args:
        data: anything that `load_images` takes. None gives the demo digits.
        config: the settings. By default they are those of the run in `out`, or else of `init_from`, or else `Config()`.
        out: the run's folder. A run that is already there is resumed. None writes nothing.
        generator: your own, from latents [B, latent_dim] to samples [B, ...]. A copy of it is trained.
        discriminators: your own, each from samples to logits [B]. Copies are trained, and their number is N.
        labels: for a conditional run on data that bring none, a class for each image, as an integer or a name.
        init_from: a saved run or a checkpoint, from whose weights a new run starts.
        device: by default CUDA when present.
        backend: "auto", "triton" (every kernel, or an error), "torch" (the engine on library ops) or "reference".
        progress: whether to show progress bars, and a line on the data.
        tensorboard: also write the metrics for TensorBoard, in the run's folder.
        data_parallel: inside a process group, train one run on all its ranks. False makes it this process's own.
    """

    def __init__(
        self,
        data: Source | Reading = None,
        config: Config | None = None,
        out: str | PathLike[str] | None = None,
        *,
        generator: nn.Module | None = None,
        discriminators: Iterable[nn.Module] | None = None,
        labels: GivenLabels | None = None,
        init_from: str | PathLike[str] | None = None,
        device: str | torch.device | None = None,
        backend: str = "auto",
        progress: bool = True,
        tensorboard: bool = False,
        data_parallel: bool = True,
    ) -> None:
        if not isinstance(config, Config | None):
            raise SettingError(f"config must be a fastgman.Config; got {type(config).__name__}")
        one_of(*BACKENDS).check("backend", backend)
        if tensorboard and out is None:
            raise SettingError("tensorboard=True needs a folder to write to; give out")
        self._group = group = Group(FLAG.check("data_parallel", data_parallel), "data_parallel")
        if backend == "reference" and not group.alone:
            raise SettingError("backend='reference' runs in one process; use another, or data_parallel=False")
        out, init_from = out if group.leads else None, checked_source(init_from)
        self._progress = progress and group.leads
        self._reading = Reading.of(data, self._progress)

        as_saved = config is None
        with group.together():
            usual = default_config(out, init_from) if as_saved and group.leads else config
        usual = group.broadcast(usual)
        config = config or usual or Config()
        check_same_config(group, config)

        with group.together(), explaining_exhaustion(config):
            self._device = group.device(device)
            self._plan = plan_for(backend, self._device, self._progress)
            ops = self._plan.ops if self._plan else Ops()
            new = group.leads and not has_checkpoint(out)
            with deterministic_mode(self._device, user_code=(generator, discriminators) != (None, None)):
                spec, samples = assemble(self._reading, config, generator, discriminators, labels, self._device, new)
                self._feed = feed_for(samples, spec.config, self._device, ops, group.ranks)
            self._spec, self._samples, self._runs_user_code = spec, samples, spec.runs_user_code
            folder = None if out is None else RunFolder(out, spec, samples, self._device, self._plan, tensorboard)
        check_same_data(group, samples)

        with self._modes(), explaining_exhaustion(config):
            state = starting_state(folder, spec, init_from, as_saved, self._plan, group)
            self._backend: Backend = (
                Reference(spec, self._feed, state, torch.float32)
                if backend == "reference"
                else Engine(spec, self._feed, state, spec.compute_dtype(self._device), ops, group.ranks)
            )
        self._steps, self._writes = int(state[STEP]), group.broadcast(folder is not None)
        self._recorder = Recorder(spec, self._backend, samples, folder, self._device, self._steps, group.leads)
        self._backend_name = backend
        self._run: Run | None = None
        self._sampling: Run | None = None  # it has only the generator
        self._in_step = False  # It stays true if an error cuts a step short.
        if folder:
            options = {"device": device and str(device), "backend": backend, "tensorboard": bool(tensorboard)}
            description = described(self._reading)
            folder.remember(trainer=options, **({"data": description} if description else {}))
        if self._steps and self._progress:
            print(f"resuming {out} at step {self._steps:,}", file=sys.stderr)

    def __setattr__(self, name: str, value: Any) -> None:
        """Assigning to `trainer.lr` would otherwise do nothing, without a word. A subclass may have attributes."""
        if name[0] != "_" and name in Config.__dataclass_fields__ and type(self) is Trainer:
            raise AttributeError(
                f"{name} is a setting, and a run's settings are fixed; vary it with Config(schedule=...), "
                "or start a new run from this one with init_from"
            )
        if name[0] != "_" and type(self) is Trainer and not hasattr(Trainer, name):
            raise AttributeError(f"Trainer has no attribute {name!r}")
        super().__setattr__(name, value)

    @property
    def config(self) -> Config:
        """The settings in force, with `penalty="auto"` and the number of own discriminators filled in."""
        return self._spec.config

    @property
    def classes(self) -> list[str]:
        """The names of a conditional run's classes, in the order of the labels that its networks get."""
        return list(self._spec.classes)

    @property
    def device(self) -> torch.device:
        """Where the run trains."""
        return self._device

    @property
    def steps(self) -> int:
        """How many steps the run has taken in all."""
        return self._steps

    def step(self, real: Tensor | None = None, latents: Tensor | None = None, labels: Any = None) -> Stats:
        """Take one step, without waiting for the device. Ctrl-C takes effect once the step is whole.

        `real` is floats [M, C, H, W] in [-1, 1] and `latents` is [M, latent_dim], where M is `config.images_per_step`.
        With a split batch, discriminator i gets the i-th `batch_size` of them. Whichever is left out is drawn. With
        `critic_steps` = k, give k·M of each, one update's after another's. In a process group they are this rank's
        share, and every rank must take the step.

        A conditional run takes `labels` with `real`: a class for each of its rows, as `sample` takes them. Keep them
        on the CPU, since checking them on a GPU waits for it.
        """
        with deferred_stop(), self._modes(), explaining_exhaustion(self.config):
            row = self._advance(own_batch(self._spec, self._device, real, latents, labels))
            self._recorder.offer(row)
            return Stats.unpacked(row)

    def fit(
        self,
        steps: int,
        *,
        save_seconds: float = 60,
        keep_every: int | None = None,
        evaluate_every: int | None = None,
        evaluator: Evaluator | None = None,
        callback: Callable[["Trainer", Stats], object] | None = None,
        callback_every: int = 100,
    ) -> Self:
        """Train until the run has taken `steps` steps in all. A NaN or an infinity stops it with a RunError.

        In a process group every rank calls it, and rank 0's numbers hold.

        Args:
            save_seconds: with a folder, the run is saved this often, at the end, and before Ctrl-C or SIGTERM is
                obeyed. Each save replaces the last.
            keep_every: also keep a checkpoint for every so many steps.
            evaluate_every: score the run every so many steps and at the end, and keep the best checkpoint.
            evaluator: what scores it; by default an `Evaluator` of the run's own data.
            callback: called as `callback(trainer, stats)`, with that step's stats on the CPU. It may sample or save.
                If it returns True or raises, the run is saved and stops.
            callback_every: it is called after every step whose number is a multiple of this.
        """
        options = FitOptions(steps, save_seconds, keep_every, evaluate_every, evaluator, callback, callback_every)
        with self._group.together():
            options = options.checked(self._writes)
            if evaluate_every and evaluator is None and self._group.leads:
                options = options._replace(evaluator=self._own_evaluator())
        options = agreed_options(self._group, options)
        with deferred_stop() as stops, self._modes(user_code=(callback, options.evaluator) != (None, None)):
            for _ in self.stepping(options, stops):
                pass
        if isinstance(self._backend, Engine) and not self._group.alone:
            self._backend.drop_graphs()  # those that hold NCCL calls would hang destroy_process_group
        return self

    def stepping(self, options: FitOptions, stops: list[int]) -> Generator[None, None, None]:
        """The loop of `fit`, which yields after each step so that a sweep can take turns. Any of `stops` ends it."""
        group, recorder, folder = self._group, self._recorder, self._recorder.folder
        callback = Callback(options.callback)
        with explaining_exhaustion(self.config), ExitStack() as stack:
            with group.together():
                if folder:
                    folder.remember(**options.recipe(self._reading, self._samples))
                    stack.enter_context(folder.held())
                if options.owes_score(self._steps):
                    self._review(Pause(scorer=options.evaluator))
            bar = stack.enter_context(ProgressBar(self._steps, options.steps, self.config.has_lam, self._progress))
            pace = Pace(options, group, self._steps, stops)

            while self._steps < options.steps and not (pace.interrupted or pace.finished):
                started = monotonic()
                recorder.note(self._advance())
                if pause := pace.pause_at(self._steps):
                    group.wait_for(self._device)
                recorder.count_time_since(started)
                if pause:
                    with group.together():
                        recorder.review(pause)
                    bar.show(recorder)
                    pace.go_on(self._steps, pause, pause.calls and callback.asks_to_stop(self, recorder.latest))
                yield

            group.wait_for(self._device)
            with group.together():
                ended_well = not (pace.interrupted or stops or callback.error)
                self._review(Pause(saves=True, scorer=options.evaluator if ended_well else None))
                bar.show(recorder)
                stack.close()  # It waits for the files, and all ranks learn of a failure to write them.
                if callback.error:
                    raise callback.error
        if stops and folder and self._progress:
            print(f"stopped at step {self._steps:,}, and saved in {folder.path}", file=sys.stderr)
        if pace.interrupted and not stops and self._steps < options.steps:
            raise RunError(f"another rank was told to stop, so the run has stopped at step {self._steps:,}")

    def save(self) -> None:
        """Write the checkpoint, the metrics and the pictures now. `fit` does so itself, and `step` does not.

        In a process group only rank 0 has anything to do, and the others may call it or not.
        """
        if not self._writes:
            raise SettingError("this trainer has no folder to save to; give it out")
        if folder := self._recorder.folder:
            with deferred_stop(), self._modes(), explaining_exhaustion(self.config), folder.held():
                self._review(Pause(saves=True))

    def snapshot(self) -> Run:
        """The run as it is now, as `load` would give it."""
        if self._run is None or self._run.steps != self._steps:
            self._run = Run(self._spec, self._backend.state(), self._device, self._samples.digest, self._backend_name)
            self._run.reading, self._run.labels = self._reading, self._samples.labels
        return self._run

    def sample(
        self, count: int | None = None, seed: int | None = None, *, label: Any = None, latents: Any = None
    ) -> Tensor:
        """uint8 [count, C, H, W] on the CPU, as `Run.sample` gives them. Sampling does not disturb training."""
        if self._sampling is None or self._sampling.steps != self._steps:
            # A snapshot would also copy the discriminators and Adam's moments, and hash the data.
            state = self._backend.state((GENERATOR, AVERAGE, STEP))
            self._sampling = Run(self._spec, state, self._device, "", self._backend_name)
        return self._sampling.sample(count, seed, label=label, latents=latents)

    def generator(self, ema: bool = True) -> nn.Module:
        """A plain copy on the CPU: latents [B, latent_dim] -> images [B, C, H, W] in [-1, 1]."""
        return self.snapshot().generator(ema)

    def discriminators(self) -> list[nn.Module]:
        """Plain copies on the CPU: images [B, C, H, W] in [-1, 1] -> logits [B]."""
        return self.snapshot().discriminators()

    def _advance(self, given: Batch = DRAWN) -> Tensor:
        """Launch one step, and return its stats as a row."""
        self._feed.prepare(self._steps)
        with self._seeded() if self._runs_user_code else nullcontext():
            self._in_step = True
            self._backend.step(given)
            self._in_step = False
        self._steps += 1
        return self._backend.stats()

    def _seeded(self) -> AbstractContextManager[None]:
        """Users' code draws from the global generators. Seeding those for each step leaves no random state to save."""
        return seeded(key_of(self.config.seed, f"modules {self._steps}", self._group.ranks.rank), self._device)

    def _modes(self, user_code: bool = False) -> AbstractContextManager[None]:
        return deterministic_mode(self._device, user_code or self._runs_user_code)

    def _review(self, pause: Pause) -> None:
        """A review that no step has just come before."""
        if self._in_step:
            raise RunError(
                f"an error cut step {self._steps + 1:,} short, and half a step is not saved. Resume from the last "
                "checkpoint with a new Trainer, or take another step to go on from these weights all the same"
            )
        self._recorder.review(pause)

    def _own_evaluator(self) -> Evaluator:
        labels = self._samples.labels or load_labels(self._reading)
        return Evaluator(self._samples.host, labels=labels, count=TRAINING_COUNT, device=self._device)
