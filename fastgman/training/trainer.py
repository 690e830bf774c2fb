"""The public face of training."""

import sys
from collections.abc import Generator, Iterable
from contextlib import closing, nullcontext
from dataclasses import asdict
from os import PathLike
from typing import Self

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..config.rules import FLAG, OFF, integer, number, one_of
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
from ..models.state import STEP, Backend, Batch, State, initial_state
from ..ops import Ops
from ..ops.random import key_of
from ..reference import Reference
from ..runs.folder import RunFolder
from ..runs.resuming import saved_config
from ..runs.run import Run
from ..utils.devices import deterministic_mode, seeded
from .assembly import assemble, own_batch
from .fitting import Schedule, fitting
from .health import explaining_exhaustion
from .recorder import Recorder
from .signals import deferred_stop

_OWN_RUNS = "for a run in each process, give data_parallel=False"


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
        config = self._agreed(config or group.broadcast(saved_config(out)) or Config())

        with group.together():
            self.device = group.device(device)
            self._plan = plan_for(backend, self.device)
            ops = self._plan.ops if self._plan else Ops()
            with deterministic_mode(self.device), explaining_exhaustion(config):
                spec, samples = assemble(data, config, generator, discriminators, self.device, self._progress)
                self._feed = feed_for(samples, spec.config, self.device, ops, group.ranks)
            self._spec, self._source, self._samples = spec, data, samples
        with deterministic_mode(self.device), explaining_exhaustion(config):
            folder, state = self._opened(out, tensorboard)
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
            schedule = self._checked(Schedule(steps, save_seconds, keep_every, evaluate_every, evaluator))
        leaders, *others = self._group.all_gather(schedule._replace(evaluator=None))
        if any(other.steps != leaders.steps for other in others):
            raise SettingError(f"the ranks of one run need the same steps; {_OWN_RUNS}")
        with deferred_stop() as stops, deterministic_mode(self.device):
            for _ in self.stepping(leaders._replace(evaluator=schedule.evaluator), stops):
                pass
        if isinstance(self._backend, Engine) and not self._group.alone:
            self._backend.drop_graphs()  # those that hold NCCL calls would hang destroy_process_group
        return self

    def stepping(self, schedule: Schedule, stops: list[int]) -> Generator[None, None, None]:
        """The loop of `fit`, which yields after each step so that a sweep can take turns. Any of `stops` ends it."""
        silent, folder = not self._progress or self._steps >= schedule.steps, self._recorder.folder
        loop = fitting(
            lambda: self._recorder.note(self._advance()),
            self._steps,
            schedule,
            self._recorder,
            self._group,
            self.device,
            stops,
        )
        with (
            explaining_exhaustion(self.config),
            closing(loop),
            tqdm(total=schedule.steps, initial=self._steps, unit="step", disable=silent) as bar,
        ):
            for stats in loop:
                if stats is not None:
                    lam = f", λ={stats.lam:.3f}" if self.config.has_lam else ""
                    bar.set_postfix_str(f"F={stats.aggregate:.3f}{lam}", refresh=False)
                    bar.update(self._steps - bar.n)
                yield
        if stops and folder and self._progress:
            print(f"stopped at step {self._steps:,}, and saved in {folder.path}", file=sys.stderr)
        if self._steps < schedule.steps and not stops:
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

    def _checked(self, given: Schedule) -> Schedule:
        steps, save_seconds = integer(0).check("steps", given.steps), number().check("save_seconds", given.save_seconds)
        keep_every = (integer(1) | OFF).check("keep_every", given.keep_every)
        evaluate_every, evaluator = (integer(1) | OFF).check("evaluate_every", given.evaluate_every), given.evaluator
        if (keep_every or evaluate_every) and not self._writes:
            raise SettingError("keep_every and evaluate_every need a folder to write to; give the trainer out")
        if evaluator is not None and not evaluate_every:
            raise SettingError("an evaluator needs evaluate_every")
        if evaluate_every and evaluator is None and self._group.leads:
            labels = None if isinstance(self._source, Samples) else load_labels(self._source)
            evaluator = Evaluator(self._samples.host, labels=labels, count=TRAINING_COUNT, device=self.device)
        return Schedule(steps, save_seconds, keep_every, evaluate_every, evaluator)

    def _advance(self, real: Tensor | None = None, latents: Tensor | None = None) -> Tensor:
        self._feed.prepare(self._steps)
        # Users' modules draw from the global generators. Seeding those for each step leaves no random state to save.
        own = self._spec.own_networks
        key = key_of(self.config.seed, f"modules {self._steps}", self._group.ranks.rank)
        with seeded(key, self.device) if own else nullcontext():
            self._backend.step(Batch(real, latents))
        self._steps += 1
        return self._backend.stats()

    def _agreed(self, config: Config) -> Config:
        first, *others = self._group.all_gather(asdict(config))
        if differing := [name for name in first if any(other[name] != first[name] for other in others)]:
            raise SettingError(
                f"the ranks of one run need the same settings, and differ in {', '.join(differing)}; {_OWN_RUNS}"
            )
        return config

    def _opened(self, out: str | PathLike[str] | None, tensorboard: bool) -> tuple[RunFolder | None, State]:
        """The folder, which rank 0 alone has, and the state from which every rank starts."""
        group, spec, folder, saved = self._group, self._spec, None, None
        if not group.alone and len(set(group.all_gather(self._samples.digest))) > 1:
            raise SettingError(f"the ranks of one run need the same data, of which each draws its share; {_OWN_RUNS}")
        with group.together():
            if out is not None:
                folder = RunFolder(out, spec, self._samples.digest, self.device, self._plan, tensorboard)
                saved = folder.saved()
        state, record = group.broadcast((saved.state, saved.plan) if saved else (initial_state(spec), None))
        if self._plan:
            self._plan.follow(record or {})
            self._plan.of_all_ranks = group.all_gather
        return folder, state
