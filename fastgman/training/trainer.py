"""The public face of training."""

import sys
from collections.abc import Generator, Iterable
from contextlib import ExitStack, nullcontext
from os import PathLike
from time import monotonic
from typing import Self

import torch
from torch import Tensor, nn

from ..config.rules import FLAG, one_of
from ..config.settings import BACKENDS, TRAINING_COUNT, Config
from ..data.feeds import feed_for
from ..data.images import Reading
from ..data.labels import load_labels
from ..data.samples import Samples
from ..data.sources import Source
from ..distributed.group import Group
from ..engine.dispatch.plan import plan_for
from ..engine.step import Engine
from ..errors import RunError, SettingError
from ..evaluation.quality import Evaluator
from ..method.stats import Stats
from ..models.state import STEP, Backend, Batch
from ..ops import Ops
from ..ops.random import key_of
from ..reference import Reference
from ..runs.folder import RunFolder, starting_state
from ..runs.resuming import saved_config
from ..runs.run import Run
from ..utils.devices import deterministic_mode, seeded
from .agreement import agreed_options, check_same_config, check_same_data
from .assembly import assemble, own_batch
from .health import explaining_exhaustion
from .pace import FitOptions, Pace
from .progress import ProgressBar
from .recorder import Recorder
from .signals import deferred_stop


class Trainer:
    """Trains one run.

    Args:
        data: anything that `load_images` takes. None gives the demo digits.
        config: the settings; by default those of the run in `out`, or else `Config()`.
        out: the run's folder. A run that is already there is resumed. None writes nothing.
        generator: your own, from latents [B, latent_dim] to samples [B, ...]. A copy of it is trained.
        discriminators: your own, each from samples to logits [B]. Copies are trained, and their number is N.
        device: by default CUDA when present.
        backend: "auto", "triton" (every kernel, or an error), "torch" (the engine on library ops) or "reference".
        progress: whether to show progress bars, and a line on the data.
        tensorboard: also write the metrics for TensorBoard, in the run's folder.
        data_parallel: inside a process group, train one run on all its ranks. False makes it this process's own.
    """

    def __init__(
        self,
        data: Source | Reading | Samples = None,
        config: Config | None = None,
        out: str | PathLike[str] | None = None,
        *,
        generator: nn.Module | None = None,
        discriminators: Iterable[nn.Module] | None = None,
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
        out, self._progress = out if group.leads else None, progress and group.leads
        config = config or group.broadcast(saved_config(out)) or Config()
        check_same_config(group, config)

        with group.together():
            self.device = group.device(device)
            self._plan = plan_for(backend, self.device)
            ops = self._plan.ops if self._plan else Ops()
            with deterministic_mode(self.device), explaining_exhaustion(config):
                spec, samples = assemble(data, config, generator, discriminators, self.device, self._progress)
                self._feed = feed_for(samples, spec.config, self.device, ops, group.ranks)
            self._spec, self._source, self._samples = spec, data, samples
        check_same_data(group, samples)
        with deterministic_mode(self.device), explaining_exhaustion(config):
            with group.together():
                folder = None if out is None else RunFolder(out, spec, samples, self.device, self._plan, tensorboard)
            state = starting_state(folder, spec, self._plan, group)
            dtype = spec.compute_dtype(self.device)
            self._backend: Backend = (
                Reference(spec, self._feed, state, torch.float32)
                if backend == "reference"
                else Engine(spec, self._feed, state, dtype, ops, group.ranks)
            )
        self._steps, self._writes = int(state[STEP]), group.broadcast(folder is not None)
        self._recorder = Recorder(self._backend, folder, self._steps)
        self._run: Run | None = None
        if self._steps and self._progress:
            print(f"resuming {out} at step {self._steps:,}", file=sys.stderr)

    @property
    def config(self) -> Config:
        """The settings in force, with `penalty="auto"` and the number of own discriminators filled in."""
        return self._spec.config

    @property
    def steps(self) -> int:
        """How many steps the run has taken in all."""
        return self._steps

    def step(self, real: Tensor | None = None, latents: Tensor | None = None) -> Stats:
        """Take one step, without waiting for the device.

        `real` is floats [M, C, H, W] in [-1, 1] and `latents` is [M, latent_dim], where M is `config.images_per_step`.
        With a split batch, discriminator i gets the i-th `batch_size` of them. Whichever is left out is drawn. With
        `critic_steps` = k, give k·M of each, one update's after another's. In a process group they are this rank's
        share, and every rank must take the step.
        """
        with deterministic_mode(self.device), explaining_exhaustion(self.config):
            config, spec = self.config, self._spec
            real = own_batch("real", real, spec.shape, spec.pixels, config, self.device)
            row = self._advance(real, own_batch("latents", latents, (config.latent_dim,), True, config, self.device))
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
    ) -> Self:
        """Train until the run has taken `steps` steps in all. A NaN or an infinity stops it with a RunError.

        With a folder, it saves every `save_seconds`, at the end, and before it obeys Ctrl-C or SIGTERM. Each save
        replaces the last, except that one for every `keep_every` steps is also kept. Every `evaluate_every` steps and
        at the end, `evaluator` scores the run (by default against its own data), and the best checkpoint is kept.
        In a process group every rank calls it, and rank 0's options hold.
        """
        with self._group.together():
            options = FitOptions(steps, save_seconds, keep_every, evaluate_every, evaluator).checked(self._writes)
            if evaluate_every and evaluator is None and self._group.leads:
                options = options._replace(evaluator=self._own_evaluator())
        options = agreed_options(self._group, options)
        with deferred_stop() as stops, deterministic_mode(self.device):
            for _ in self.stepping(options, stops):
                pass
        if isinstance(self._backend, Engine) and not self._group.alone:
            self._backend.drop_graphs()  # those that hold NCCL calls would hang destroy_process_group
        return self

    def stepping(self, options: FitOptions, stops: list[int]) -> Generator[None, None, None]:
        """The loop of `fit`, which yields after each step so that a sweep can take turns. Any of `stops` ends it."""
        group, recorder, folder = self._group, self._recorder, self._recorder.folder
        with ExitStack() as stack, explaining_exhaustion(self.config):
            with group.together():
                stack.enter_context(folder.held() if folder else nullcontext())
            bar = stack.enter_context(ProgressBar(self._steps, options.steps, self.config.has_lam, self._progress))
            pace = Pace(options, group, self._steps, stops)
            while self._steps < options.steps and not pace.stopped:
                started = monotonic()
                recorder.note(self._advance())
                if pause := pace.pause_at(self._steps):
                    group.wait_for(self.device)
                    with group.together():
                        bar.show(self._steps, recorder.review())
                if folder:
                    folder.seconds += monotonic() - started
                if pause:
                    with group.together():
                        if folder and (pause.saves or pause.scores):
                            recorder.save(pause.keeps, options.evaluator if pause.scores else None, pause.saves)
                    pace.go_on(self._steps, pause)
                yield
            group.wait_for(self.device)
            with group.together():
                recorder.save(scorer=None if pace.stopped else options.evaluator)
        if stops and folder and self._progress:
            print(f"stopped at step {self._steps:,}, and saved in {folder.path}", file=sys.stderr)
        if self._steps < options.steps and not stops:
            raise RunError(f"another rank was told to stop, so the run has stopped at step {self._steps:,}")

    def save(self) -> None:
        """Write the checkpoint, the metrics and the pictures now. `fit` does so itself, and `step` does not.

        In a process group only rank 0 has anything to do, and the others may call it or not.
        """
        if not self._writes:
            raise SettingError("this trainer has no folder to save to; give it out")
        if folder := self._recorder.folder:
            with deferred_stop(), deterministic_mode(self.device), explaining_exhaustion(self.config), folder.held():
                self._recorder.save()

    def snapshot(self) -> Run:
        """The run as it is now, as `load` would give it."""
        if self._run is None or self._run.steps != self._steps:
            self._run = Run(self._spec, self._backend.state(), self.device, self._samples.digest)
        return self._run

    def sample(self, count: int, seed: int | None = None) -> Tensor:
        """uint8 [count, C, H, W] on the CPU, from the averaged generator. Sampling does not disturb training."""
        return self.snapshot().sample(count, seed)

    def generator(self, ema: bool = True) -> nn.Module:
        """A plain copy on the CPU: latents [B, latent_dim] -> images [B, C, H, W] in [-1, 1]."""
        return self.snapshot().generator(ema)

    def discriminators(self) -> list[nn.Module]:
        """Plain copies on the CPU: images [B, C, H, W] in [-1, 1] -> logits [B]."""
        return self.snapshot().discriminators()

    def _own_evaluator(self) -> Evaluator:
        labels = None if isinstance(self._source, Samples) else load_labels(self._source)
        return Evaluator(self._samples.host, labels=labels, count=TRAINING_COUNT, device=self.device)

    def _advance(self, real: Tensor | None = None, latents: Tensor | None = None) -> Tensor:
        self._feed.prepare(self._steps)
        # Users' modules draw from the global generators. Seeding those for each step leaves no random state to save.
        own = self._spec.own_networks
        key = key_of(self.config.seed, f"modules {self._steps}", self._group.ranks.rank)
        with seeded(key, self.device) if own else nullcontext():
            self._backend.step(Batch(real, latents))
        self._steps += 1
        return self._backend.stats()
