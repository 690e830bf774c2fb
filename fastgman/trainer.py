"""The public face of training."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from math import inf
from os import PathLike
from time import monotonic
from typing import Self

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .assembly import assemble
from .config import BACKENDS, MEANS, Config
from .data.sources import Source
from .devices import choose_device, compute_dtype, own_modes, seeded
from .engine.plan import choose_ops
from .engine.step import Engine
from .errors import SettingError
from .feeds import feed_for
from .game import Stats
from .memory import explaining_exhaustion
from .ops import Ops
from .ops.random import key_of
from .reference import Reference
from .rules import OFF, integer, number, one_of
from .runs.folder import RunFolder
from .runs.recorder import Recorder
from .runs.run import Run
from .runs.signals import deferred_stop
from .state import STEP, Backend, initial_state

_REVIEW_SECONDS = 0.5  # between looks at the stats, each of which waits for the device
_LARGEST_INPUT = 32  # lets added noise and normal latents through, but not pixels in [0, 255]


class Trainer:
    """Trains one run.

    Args:
        data: anything that `load_images` takes. None gives the demo digits.
        config: the settings; by default `Config()`.
        out: the run's folder. A run that is already there is resumed. None writes nothing.
        generator: your own, from latents [B, latent_dim] to samples [B, ...]. A copy of it is trained.
        discriminators: your own, each from samples to logits [B]. Copies are trained, and their number is N.
        device: by default CUDA when present.
        backend: "auto", "triton" (every kernel, or an error), "torch" (the engine on library ops) or "reference".
        progress: whether to show progress bars, and a line on the data.
        tensorboard: also write the metrics for TensorBoard, in the run's folder.
    """

    def __init__(
        self,
        data: Source = None,
        config: Config | None = None,
        out: str | PathLike[str] | None = None,
        *,
        generator: nn.Module | None = None,
        discriminators: Iterable[nn.Module] | None = None,
        device: str | torch.device | None = None,
        backend: str = "auto",
        progress: bool = True,
        tensorboard: bool = False,
    ) -> None:
        config = Config() if config is None else config
        if not isinstance(config, Config):
            raise SettingError(f"config must be a fastgman.Config; got {type(config).__name__}")
        one_of(*BACKENDS).check("backend", backend)
        if tensorboard and out is None:
            raise SettingError("tensorboard=True needs a folder to write to; give out")
        self.device, self._progress = choose_device(device), progress
        ops = Ops() if backend == "reference" else choose_ops(backend, self.device)

        with own_modes(self.device), explaining_exhaustion(config):
            architecture, samples = assemble(data, config, generator, discriminators, self.device, progress)
            self._architecture, self._feed = architecture, feed_for(samples, architecture.config, self.device, ops)
            self._folder = None if out is None else RunFolder(out, architecture, samples, self.device, tensorboard)
            state = (self._folder and self._folder.saved_state()) or initial_state(architecture)
            dtype = compute_dtype(config.precision, self.device, architecture.pixels)
            self._backend: Backend = (
                Reference(architecture, self._feed, state, torch.float32)
                if backend == "reference"
                else Engine(architecture, self._feed, state, dtype, ops)
            )
        self._steps = int(state[STEP])
        self._recorder = Recorder(self._backend, self._folder, self._steps)
        self._run: Run | None = None
        if self._steps and progress:
            print(f"resuming {out} at step {self._steps:,}", file=sys.stderr)

    @property
    def config(self) -> Config:
        return self._architecture.config

    @property
    def steps(self) -> int:
        """How many steps the run has taken in all."""
        return self._steps

    def step(self, real: Tensor | None = None, latents: Tensor | None = None) -> Stats:
        """Take one step, without waiting for the device.

        `real` is floats [M, C, H, W] in [-1, 1] and `latents` is [M, latent_dim], where M is `config.images_per_step`.
        With a split batch, discriminator i gets the i-th `batch_size` of them. Whichever is left out is drawn. With
        `critic_steps` = k, give k·M of each, one update's after another's.
        """
        with own_modes(self.device), explaining_exhaustion(self.config):
            real = self._own_input("real", real, self._architecture.shape, self._architecture.pixels)
            row = self._advance(real, self._own_input("latents", latents, (self.config.latent_dim,), bounded=True))
            self._recorder.offer(row)
            return Stats.unpacked(row)

    def fit(self, steps: int, *, save_seconds: float = 60, keep_every: int | None = None) -> Self:
        """Train until the run has taken `steps` steps in all. A NaN or an infinity stops it with a RunError.

        With a folder, it saves every `save_seconds`, at the end, and before it obeys Ctrl-C or SIGTERM. Each save
        replaces the last, except that one for every `keep_every` steps is also kept.
        """
        steps, save_seconds = integer(0).check("steps", steps), number().check("save_seconds", save_seconds)
        keep_every, quiet = (
            (integer(1) | OFF).check("keep_every", keep_every),
            not self._progress or self._steps >= steps,
        )
        with self._saving() as stops, tqdm(total=steps, initial=self._steps, unit="step", disable=quiet) as bar:
            reviewed = saved = monotonic()
            while self._steps < steps and not stops:
                self._recorder.note(self._advance())
                if monotonic() - reviewed >= _REVIEW_SECONDS or self._steps == steps:
                    self._show(bar, self._recorder.review())
                    reviewed = monotonic()
                keep = keep_every is not None and self._steps % keep_every == 0
                if self._folder and (keep or monotonic() - saved >= save_seconds):
                    self._recorder.save(keep)
                    saved = monotonic()
        return self

    def save(self) -> None:
        """Write the checkpoint, the metrics and the pictures now. `fit` does so itself, and `step` does not."""
        if self._folder is None:
            raise SettingError("this trainer has no folder to save to; give it out")
        with self._saving():
            pass

    def sample(self, count: int, seed: int | None = None) -> Tensor:
        """uint8 [count, C, H, W] on the CPU, from the averaged generator. Sampling does not disturb training."""
        return self._snapshot().sample(count, seed)

    def generator(self, ema: bool = True) -> nn.Module:
        """A plain copy on the CPU: latents [B, latent_dim] -> images [B, C, H, W] in [-1, 1]."""
        return self._snapshot().generator(ema)

    def discriminators(self) -> list[nn.Module]:
        """Plain copies on the CPU: images [B, C, H, W] in [-1, 1] -> logits [B]."""
        return self._snapshot().discriminators()

    @contextmanager
    def _saving(self) -> Iterator[list[int]]:
        """Hold the folder, and save on leaving without an error. Yields the stop signals that wait for that save."""
        held = self._folder.held() if self._folder else nullcontext()
        with deferred_stop() as stops, held, own_modes(self.device), explaining_exhaustion(self.config):
            yield stops
            self._recorder.save()
            if stops and self._folder and self._progress:
                print(f"stopped at step {self._steps:,}, and saved in {self._folder.path}", file=sys.stderr)

    def _advance(self, real: Tensor | None = None, latents: Tensor | None = None) -> Tensor:
        self._feed.prepare(self._steps)
        # Users' modules draw from the global generators. Seeding those for each step leaves no random state to save.
        own = self._architecture.own_networks
        with seeded(key_of(self.config.seed, f"modules {self._steps}"), self.device) if own else nullcontext():
            self._backend.step(real, latents)
        self._steps += 1
        return self._backend.stats()

    def _own_input(self, name: str, tensor: Tensor | None, each: tuple[int, ...], bounded: bool) -> Tensor | None:
        """[k·M, ...] -> [k, M, ...] on the device."""
        if tensor is None:
            return None
        turns = self.config.critic_steps
        shape = (turns * self.config.images_per_step, *each)
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.shape != shape:
            got = (
                f"{tensor.dtype} of shape {tuple(tensor.shape)}"
                if isinstance(tensor, Tensor)
                else type(tensor).__name__
            )
            why = f", which is a batch for each of {turns} critic steps" if turns > 1 else ""
            raise SettingError(f"{name} must be a floating-point tensor of shape {shape}{why}; got {got}")
        # Looking at values on a GPU would wait for it, so only those on the host are checked.
        if tensor.is_cpu and not (peak := float(tensor.detach().abs().max())) < (_LARGEST_INPUT if bounded else inf):
            raise SettingError(f"{name} must be finite{' and scaled to about [-1, 1]' * bounded}; it reaches {peak:g}")
        return tensor.detach().to(self.device, torch.float32, copy=tensor.is_inference()).unflatten(0, (turns, -1))

    def _snapshot(self) -> Run:
        if self._run is None or self._run.steps != self._steps:
            self._run = Run(self._architecture, self._backend.state(), self.device)
        return self._run

    def _show(self, bar: tqdm, stats: Stats | None) -> None:
        if stats is not None:
            lam = f", λ={stats.lam:.3f}" if self.config.aggregate in MEANS else ""
            bar.set_postfix_str(f"F={stats.aggregate:.3f}{lam}", refresh=False)
        bar.update(self._steps - bar.n)
