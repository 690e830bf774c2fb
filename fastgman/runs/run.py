"""A run at one step: its networks as plain modules, and samples."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from math import prod
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.modules.batchnorm import _NormBase

from ..config.rules import OFF, SEED, integer
from ..config.settings import Config
from ..errors import RunError
from ..models.networks import Networks, copy_of
from ..models.spec import Absent, RunSpec
from ..models.state import AVERAGE, GENERATOR, STEP, State, copy_into, tensors_of, weights_of
from ..ops.random import key_of
from ..utils.devices import deterministic_mode, seeded
from .export import export_generator

_CALIBRATION_LATENTS, _CALIBRATION_SEED = 1024, 2**31 - 1
_VALUES_AT_ONCE, _LEAST_BATCH = 2**17, 16


class Run:
    """What `fastgman.load` returns. Modules are copies, on the CPU and in evaluation mode."""

    def __init__(self, spec: RunSpec, state: State, device: torch.device, data_digest: str) -> None:
        self.data_digest = data_digest
        self.spec, self.state, self.device = spec, state, device
        self._batch = min(max(_LEAST_BATCH, _VALUES_AT_ONCE // prod(spec.shape)), _CALIBRATION_LATENTS)

    @property
    def config(self) -> Config:
        """The run's settings."""
        return self.spec.config

    @property
    def steps(self) -> int:
        """How many steps it had taken."""
        return int(self.state[STEP])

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
        batches, first = self.batches(count, seed), 0
        dtype = torch.uint8 if self.spec.pixels else torch.float32
        samples = torch.empty(count, *self.spec.shape, dtype=dtype, device="cpu")
        for batch in batches:
            samples[first : (first := first + len(batch))] = batch
        return samples

    def batches(self, count: int, seed: int | None = None, *, between: int | None = None) -> Iterator[Tensor]:
        """The samples of `sample`, a batch at a time.

        With `between`, each becomes a walk of that many samples from its latent to the next one's.
        """
        count, between = integer(1).check("count", count), (integer(2) | OFF).check("between", between)
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else SEED.check("seed", seed)
        source = torch.Generator().manual_seed(seed)
        if between is None:
            latents = (self._latents(min(self._batch, count - first), source) for first in range(0, count, self._batch))
        else:
            ends = pairwise(self._latents(1, source) for _ in range(count + 1))
            latents = (part for start, end in ends for part in _arc(start, end, between).split(self._batch))
        return (self._render(each, key_of(seed, f"batch {index}")) for index, each in enumerate(latents))

    def export(self, path: str | PathLike[str]) -> None:
        """Write `generator()` as a torch.export program (.pt2) or as ONNX (.onnx). Neither needs fastgman to run."""
        export_generator(self.generator(), self.config.latent_dim, Path(path).expanduser())

    def _render(self, latents: Tensor, seed: int) -> Tensor:
        """Every batch is filled up to one size, since the libraries' rounding depends on it."""
        sampler = self._sampler
        with deterministic_mode(self.device), torch.no_grad(), seeded(seed, self.device):
            made = sampler(pad(latents, (0, 0, 0, self._batch - len(latents))).to(self.device))[: len(latents)]
            if self.spec.pixels:
                made = made.add(1).mul_(127.5).round_().clamp_(0, 255).byte()
            return made.cpu().contiguous()

    def _latents(self, count: int, source: torch.Generator | None = None) -> Tensor:
        """Drawn on the CPU, so that a seed means the same latents on every device."""
        return 2 * torch.rand(count, self.config.latent_dim, generator=source, dtype=torch.float32, device="cpu") - 1

    def _network(self, name: str) -> nn.Module:
        if isinstance(getattr(self.spec, name), Absent):
            raise RunError(f"this run was trained with its own {name}; hand that in again: load(path, {name}=...)")
        return self._networks.get_submodule(name)

    @cached_property
    def _networks(self) -> Networks:
        with deterministic_mode(self.device):
            networks = Networks(self.spec).eval()
            copy_into(tensors_of(networks), self.state)
        return networks

    @cached_property
    def _sampler(self) -> nn.Module:
        with deterministic_mode(self.device), torch.no_grad():
            generator = copy_of(self._network("generator")).to(self.device)
            if self.config.ema:
                copy_into(weights_of(generator), self.state, AVERAGE + GENERATOR)
                self._calibrate(generator)
        return generator

    def _calibrate(self, generator: nn.Module) -> None:
        """Measure running statistics for the averaged weights: the trained generator's do not fit them."""
        momenta = {layer: layer.momentum for layer in generator.modules() if isinstance(layer, _NormBase)}
        own = self.spec.generator
        for layer, original in zip(
            generator.train().modules(), (generator if own is None else own).modules(), strict=True
        ):
            layer.training = original.training
        with seeded(_CALIBRATION_SEED, self.device):
            for seen in range(_CALIBRATION_LATENTS // self._batch):
                for norm in momenta:
                    norm.momentum = 1 / (seen + 1)  # a plain mean over the batches
                generator(self._latents(self._batch).to(self.device))
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        generator.eval()


def _arc(start: Tensor, end: Tensor, count: int) -> Tensor:
    """[count, latent_dim]. On a straight line the middle would be 30% shorter than any latent that training draws."""
    angles = torch.linspace(0, torch.pi / 2, count, device="cpu")[:, None]
    return angles.cos() * start + angles.sin() * end


def _plain(module: nn.Module) -> nn.Module:
    copy = copy_of(module).cpu()
    for weight in copy.parameters():
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    return copy
