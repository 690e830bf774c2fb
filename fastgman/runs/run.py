"""A run at one step: its networks as plain modules, and samples."""

from copy import deepcopy
from functools import cached_property

import torch
from torch import Tensor, nn

from ..architecture import NORM_MOMENTUM, Architecture
from ..config import Config
from ..devices import own_modes
from ..networks import Players
from ..rules import OFF, SEED, integer
from ..state import AVERAGE, GENERATOR, STEP, State, copy_into, tensors_of

_CALIBRATION_LATENTS, _CALIBRATION_SEED = 1024, 2**31 - 1
_PIXELS_AT_ONCE, _LEAST_BATCH = 2**17, 16


class Run:
    """What `fastgman.load` returns. Modules are copies, on the CPU and in evaluation mode."""

    def __init__(self, architecture: Architecture, state: State, device: torch.device) -> None:
        self._architecture, self._state, self._device = architecture, state, device
        self._batch = max(_LEAST_BATCH, _PIXELS_AT_ONCE // architecture.side**2)

    @property
    def config(self) -> Config:
        return self._architecture.config

    @property
    def steps(self) -> int:
        return int(self._state[STEP])

    def generator(self, ema: bool = True) -> nn.Module:
        """Latents [B, latent_dim], uniform on [-1, 1] -> images [B, C, H, W] in [-1, 1].

        It is the averaged generator, unless `ema` is false or the run keeps no average.
        """
        return deepcopy(self._sampler if ema else self._players.generator).cpu()

    def discriminators(self) -> list[nn.Module]:
        """Each maps images [B, C, H, W] in [-1, 1] to logits [B]."""
        return list(deepcopy(self._players.discriminators))

    def sample(self, count: int, seed: int | None = None) -> Tensor:
        """uint8 [count, C, H, W] on the CPU, from `generator()`. With no seed, torch's global generator draws."""
        count, seed = integer(1).check("count", count), (SEED | OFF).check("seed", seed)
        side, source = self._architecture.side, None if seed is None else torch.Generator().manual_seed(seed)
        with own_modes(self._device), torch.no_grad():
            images = torch.empty(count, self._architecture.channels, side, side, dtype=torch.uint8, device="cpu")
            for part in images.split(self._batch):
                part.copy_(self._sampler(self._latents(len(part), source)).add_(1).mul_(127.5).round_())
        return images

    def _latents(self, count: int, source: torch.Generator | None) -> Tensor:
        uniform = torch.rand(count, self.config.latent_dim, generator=source, dtype=torch.float32, device="cpu")
        return (2 * uniform - 1).to(self._device)

    @cached_property
    def _players(self) -> Players:
        with own_modes(self._device):
            players = Players(self._architecture).eval()
            copy_into(tensors_of(players), self._state)
        return players

    @cached_property
    def _sampler(self) -> nn.Module:
        with own_modes(self._device), torch.no_grad():
            generator = deepcopy(self._players.generator).to(self._device)
            if self.config.ema:
                copy_into(dict(generator.named_parameters()), self._state, AVERAGE + GENERATOR)
                self._calibrate(generator)
        return generator

    def _calibrate(self, generator: nn.Module) -> None:
        """Measure batch-norm statistics for the averaged weights: the trained generator's do not fit them."""
        norms = [layer for layer in generator.modules() if isinstance(layer, nn.BatchNorm2d)]
        source = torch.Generator().manual_seed(_CALIBRATION_SEED)
        generator.train()
        for seen in range(_CALIBRATION_LATENTS // self._batch):
            for norm in norms:
                norm.momentum = 1 / (seen + 1)  # a plain mean over the batches
            generator(self._latents(self._batch, source))
        for norm in norms:
            norm.momentum = NORM_MOMENTUM
        generator.eval()
