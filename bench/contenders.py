"""Whatever takes a step in a benchmark: fastgman, a part of its design, or a rival. Each lives in its own process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from unittest import mock

import torch

from fastgman import Config, Trainer
from fastgman.engine import graph
from fastgman.models.networks import Networks
from fastgman.ops import Ops

from . import parity
from .flavours import flavours
from .parity import Gradients
from .stock import rival
from .workloads import EVERY_WORKLOAD, OWN, images_for

OURS = "fastgman"
# The design, one layer at a time. With the kernels on top it is fastgman itself, as the second rung is on a CPU.
LADDER = ("one-backward", "one-backward+grouping", "one-backward+grouping+graph")


def ladder(device: torch.device) -> tuple[str, ...]:
    return LADDER if device.type == "cuda" else LADDER[:1]


class Ours:
    """fastgman, or a rung of the ladder."""

    def __init__(self, workload: str, name: str, device: torch.device) -> None:
        self._workload, self._name, self._device = workload, name, device
        self._spec = EVERY_WORKLOAD[workload]

    def compile(self) -> None:
        """Fill Triton's cache while others use the GPU too. Timings taken meanwhile must not reach the plan."""
        with TemporaryDirectory() as plans, mock.patch.dict(os.environ, FASTGMAN_CACHE=plans):
            self._trainer(self._spec.config).step()
            parity.trainer_gradients(self._spec, self._trainer)

    def settle(self) -> Gradients:
        """Become ready for timing, on an idle device, and return the first update's gradients."""
        gradients = parity.trainer_gradients(self._spec, self._trainer)
        self.step = self._trainer(self._spec.config).step
        self.step()
        return gradients

    def _trainer(self, config: Config) -> Trainer:
        own = Networks(self._spec).discriminators if self._workload == OWN else None
        options = {"discriminators": own, "device": self._device, "progress": False}
        if self._name == OURS:
            return Trainer(images_for(self._spec), config, **options)
        with _only(self._name.split("+")):
            return Trainer(images_for(self._spec), config, backend="torch", **options)


class Rival:
    """A flavour of stock PyTorch, with the methods of `Ours`."""

    def __init__(self, workload: str, name: str, device: torch.device) -> None:
        torch._dynamo.config.recompile_limit = 256
        torch._functorch.config.donated_buffer = False  # Two backward passes go through one compiled forward pass.
        self._spec, self._gradients = EVERY_WORKLOAD[workload], None
        self._stock = rival(self._spec, images_for(self._spec), flavours(device)[name], device)
        self.step = self._stock.step

    def compile(self) -> None:
        # cuDNN keeps its choices apart for each value of this flag, so those of a busy GPU are not used later.
        torch.backends.cudnn.deterministic = True
        self._gradients = parity.stock_gradients(self._stock, self._spec)
        self._stock.warm_up()

    def settle(self) -> Gradients:
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
        gradients = self._gradients or parity.stock_gradients(self._stock, self._spec)
        self.step()
        return gradients


def contender_for(workload: str, name: str, device: torch.device) -> Ours | Rival:
    return (Ours if name == OURS or name in LADDER else Rival)(workload, name, device)


def check_parity(gradients: Gradients, workload: str, name: str, device: torch.device) -> None:
    spec, flavour = EVERY_WORKLOAD[workload], flavours(device).get(name)
    exact = flavour and not flavour.bf16 and device.type == "cpu"
    tolerance = parity.EXACT if exact else parity.ROUNDED
    parity.check(gradients, parity.without_draws(spec) if flavour else spec, device, tolerance)


@contextmanager
def _only(layers: list[str]) -> Iterator[None]:
    """Trainers that are built meanwhile have these layers alone."""
    twins, convolutions = Ops(), ("conv", "conv_transpose", "weight_gradient")
    looped = {name: partial(getattr(twins, name), looped="grouping" not in layers) for name in convolutions}
    with (
        mock.patch("fastgman.training.trainer.Ops", return_value=replace(twins, **looped)),
        mock.patch.object(graph, "can_capture", return_value="graph" in layers),
    ):
        yield
