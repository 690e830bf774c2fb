"""A run at one step: its networks as plain modules, and samples."""

from contextlib import nullcontext
from functools import cached_property
from math import prod

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from ..architecture import Absent, Architecture
from ..config import Config
from ..devices import own_modes, seeded
from ..errors import RunError
from ..networks import Players, copy_of
from ..rules import OFF, SEED, integer
from ..state import AVERAGE, GENERATOR, STEP, State, copy_into, tensors_of, weights_of

_CALIBRATION_LATENTS, _CALIBRATION_SEED = 1024, 2**31 - 1
_VALUES_AT_ONCE, _LEAST_BATCH = 2**17, 16


class Run:
    """What `fastgman.load` returns. Modules are copies, on the CPU and in evaluation mode."""

    def __init__(self, architecture: Architecture, state: State, device: torch.device) -> None:
        self._architecture, self._state, self._device = architecture, state, device
        self._batch = min(max(_LEAST_BATCH, _VALUES_AT_ONCE // prod(architecture.shape)), _CALIBRATION_LATENTS)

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
        return _plain(self._sampler if ema else self._network("generator"))

    def discriminators(self) -> list[nn.Module]:
        """Each maps images [B, C, H, W] in [-1, 1] to logits [B]."""
        return list(_plain(self._network("discriminators")).children())

    def sample(self, count: int, seed: int | None = None) -> Tensor:
        """uint8 [count, C, H, W] on the CPU, from `generator()`. With no seed, torch's global generator draws.

        A run on data that are not pixels gives float32 [count, ...].
        """
        count, seed = integer(1).check("count", count), (SEED | OFF).check("seed", seed)
        sampler, pixels = self._sampler, self._architecture.pixels
        with own_modes(self._device), torch.no_grad(), nullcontext() if seed is None else seeded(seed, self._device):
            dtype = torch.uint8 if pixels else torch.float32
            samples = torch.empty(count, *self._architecture.shape, dtype=dtype, device="cpu")
            for part in samples.split(self._batch):
                made = sampler(self._latents(len(part))).reshape(part.shape)
                part.copy_(made.add(1).mul_(127.5).round_().clamp_(0, 255) if pixels else made)
        return samples

    def _latents(self, count: int) -> Tensor:
        """Drawn on the CPU, so that a seed means the same latents on every device."""
        return (2 * torch.rand(count, self.config.latent_dim, dtype=torch.float32, device="cpu") - 1).to(self._device)

    def _network(self, name: str) -> nn.Module:
        if isinstance(getattr(self._architecture, name), Absent):
            raise RunError(f"this run was trained with its own {name}; hand that in again: load(path, {name}=...)")
        return self._players.get_submodule(name)

    @cached_property
    def _players(self) -> Players:
        with own_modes(self._device):
            players = Players(self._architecture).eval()
            copy_into(tensors_of(players), self._state)
        return players

    @cached_property
    def _sampler(self) -> nn.Module:
        with own_modes(self._device), torch.no_grad():
            generator = copy_of(self._network("generator")).to(self._device)
            if self.config.ema:
                copy_into(weights_of(generator), self._state, AVERAGE + GENERATOR)
                self._calibrate(generator)
        return generator

    def _calibrate(self, generator: nn.Module) -> None:
        """Measure running statistics for the averaged weights: the trained generator's do not fit them."""
        momenta = {layer: layer.momentum for layer in generator.modules() if isinstance(layer, _NormBase)}
        with seeded(_CALIBRATION_SEED, self._device):
            for seen in range(_CALIBRATION_LATENTS // self._batch):
                for norm in momenta:
                    norm.momentum = 1 / (seen + 1)  # a plain mean over the batches
                generator.train()(self._latents(self._batch))
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        generator.eval()


def _plain(module: nn.Module) -> nn.Module:
    copy = copy_of(module).cpu()
    for weight in copy.parameters():
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    return copy
