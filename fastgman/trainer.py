"""The public face of training."""

import logging
from collections.abc import Iterable
from contextlib import nullcontext
from math import inf
from os import PathLike
from time import monotonic
from typing import Self

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .assembly import assemble
from .config import BACKENDS, MEANS, Config
from .data.images import Source
from .devices import choose_device, compute_dtype, own_modes, seeded
from .draws import key_of
from .engine.plan import choose_ops
from .engine.step import Engine
from .errors import RunError, SettingError
from .game import Stats
from .reference import Reference
from .rules import integer, number, one_of
from .runs.folder import RunFolder
from .runs.run import Run
from .runs.signals import deferred_stop
from .state import ADAM_MEAN, ADAM_SQUARE, STEP, Backend, State, initial_state

_WATCH_SECONDS = 0.25  # between looks at the stats, each of which waits for the device
_LARGEST_INPUT = 32  # lets added noise and normal latents through, but not pixels in [0, 255]

log = logging.getLogger(__name__)


class Trainer:
    """Trains one run.

    Args:
        data: a path, an array or a tensor, as `load_images` takes them. None gives the demo digits.
        config: the settings; by default `Config()`.
        out: the run's folder. A run that is already there is resumed. None writes nothing.
        generator: your own, from latents [B, latent_dim] to samples [B, ...]. A copy of it is trained.
        discriminators: your own, each from samples to logits [B]. Copies are trained, and their number is N.
        device: by default CUDA when present.
        backend: "auto", "triton" (every kernel, or an error), "torch" (the engine on library ops) or "reference".
        progress: whether `fit` shows a progress bar.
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
    ) -> None:
        config = Config() if config is None else config
        if not isinstance(config, Config):
            raise SettingError(f"config must be a fastgman.Config; got {type(config).__name__}")
        one_of(*BACKENDS).check("backend", backend)
        self.device, self._progress = choose_device(device), progress
        ops = None if backend == "reference" else choose_ops(backend, self.device)

        with own_modes(self.device):
            architecture, images = assemble(data, config, generator, discriminators, self.device)
            self._architecture, dtype = architecture, compute_dtype(config.precision, self.device, architecture.pixels)
            self._folder = None if out is None else RunFolder(out, architecture, images)
            saved = self._folder and self._folder.saved_state()
            state, images = saved or initial_state(architecture), images.to(self.device)
            self._backend: Backend = (
                Reference(architecture, images, state, torch.float32)
                if ops is None
                else Engine(architecture, images, state, dtype, ops)
            )
        self._steps = int(state[STEP])
        self._saved_steps = self._steps if saved else None
        self._run: Run | None = None
        if saved:
            log.info(f"resuming {out} at step {self._steps:,}")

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
        with own_modes(self.device):
            real = self._own_input("real", real, self._architecture.shape, self._architecture.pixels)
            self._advance(real, self._own_input("latents", latents, (self.config.latent_dim,), bounded=True))
            return self._backend.stats()

    def fit(self, steps: int, *, save_seconds: float = 60) -> Self:
        """Train until the run has taken `steps` steps in all.

        With a folder, it saves every `save_seconds`, at the end, and before it obeys Ctrl-C or SIGTERM.
        """
        steps, save_seconds = integer(0).check("steps", steps), number().check("save_seconds", save_seconds)
        with (
            deferred_stop() as stops,
            self._folder.held() if self._folder else nullcontext(),
            own_modes(self.device),
            tqdm(
                total=steps, initial=self._steps, unit="step", disable=not self._progress or self._steps >= steps
            ) as bar,
        ):
            watched = saved = monotonic()
            while self._steps < steps and not stops:
                self._advance()
                if monotonic() - watched >= _WATCH_SECONDS or self._steps == steps:
                    self._watch(bar)
                    watched = monotonic()
                if monotonic() - saved >= save_seconds:
                    self._save()
                    saved = monotonic()
            self._save()
        return self

    def sample(self, count: int, seed: int | None = None) -> Tensor:
        """uint8 [count, C, H, W] on the CPU, from the averaged generator. Sampling does not disturb training."""
        return self._snapshot().sample(count, seed)

    def generator(self, ema: bool = True) -> nn.Module:
        """A plain copy on the CPU: latents [B, latent_dim] -> images [B, C, H, W] in [-1, 1]."""
        return self._snapshot().generator(ema)

    def discriminators(self) -> list[nn.Module]:
        """Plain copies on the CPU: images [B, C, H, W] in [-1, 1] -> logits [B]."""
        return self._snapshot().discriminators()

    def _advance(self, real: Tensor | None = None, latents: Tensor | None = None) -> None:
        # Users' modules draw from torch's generator. Seeding it for each step leaves no random state to save.
        seed = key_of(self.config.seed, f"modules {self._steps}")
        with seeded(seed, self.device) if self._architecture.own_networks else nullcontext():
            self._backend.step(real, latents)
        self._steps += 1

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

    def _watch(self, bar: tqdm) -> None:
        stats = self._backend.stats()
        if not stats.aggregate.isfinite():
            raise self._divergence("F")
        lam = f", λ={stats.lam:.3f}" if self.config.aggregate in MEANS else ""
        bar.set_postfix_str(f"F={stats.aggregate:.3f}{lam}", refresh=False)
        bar.update(self._steps - bar.n)

    def _save(self) -> None:
        if self._folder is None or self._saved_steps == self._steps:
            return
        state: State = self._backend.state()
        for name, tensor in state.items():
            # Only what trains: a user's buffer may hold an infinity on purpose, as an attention mask does.
            if ADAM_MEAN + name in state and not (
                tensor.isfinite().all() and state[ADAM_SQUARE + name].isfinite().all()
            ):
                raise self._divergence(name)
        self._run = Run(self._architecture, state, self.device)
        self._folder.save(state, self._run)
        self._saved_steps = self._steps

    def _divergence(self, name: str) -> RunError:
        kept = "" if self._saved_steps is None else f" The checkpoint of step {self._saved_steps:,} is kept."
        return RunError(f"training diverged: {name} is not finite at step {self._steps:,}. Try a lower lr.{kept}")
