"""Turning latents into samples, with the built-in generator or the user's own.

A renderer fills every batch up to one size. The libraries' rounding depends on the size, and a sample must not.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from math import prod

import torch
from torch import Tensor, nn

from ..engine.custom.anchors import restoring
from ..engine.dispatch.plan import planned_ops
from ..engine.sampler import Sampler, largest_map, measure_statistics
from ..models.conditioning import append_labels, network_inputs
from ..models.networks import copy_of
from ..models.spec import RunSpec
from ..models.state import AVERAGE, GENERATOR, State, copy_into, tensors_of, weights_of
from ..ops import Ops
from ..ops.random import key_of
from ..utils.devices import deterministic_mode, seeded
from .inputs import Inputs, Request

_CALIBRATION_LATENTS, _CALIBRATION_SEED = 1024, 2**31 - 1
_LEAST_BATCH = 16
_MODULE_VALUES = 2**17  # in the samples of a batch that calibrates, or that goes through the user's module

# By the device's type. A CPU is fastest on what fits its cache, and a GPU on few launches and fewer waits.
_LARGEST_BATCH = {"cpu": 64, "cuda": 1024}
_MAP_VALUES = {"cpu": 2**22, "cuda": 2**25}  # in the largest feature map of a batch
_SPAN_VALUES = {"cpu": 2**20, "cuda": 2**25}  # in the samples that are made between two copies to the host


class Renderer(ABC):
    """A run's generator, ready to sample: with the averaged weights, if there are any, and statistics that fit them."""

    batch: int  # samples in one call of the generator

    def __init__(self, spec: RunSpec, device: torch.device) -> None:
        self._spec, self._device = spec, device
        self._module_batch = min(max(_LEAST_BATCH, _MODULE_VALUES // prod(spec.shape)), _CALIBRATION_LATENTS)
        self.dtype = torch.uint8 if spec.pixels else torch.float32

    def spans(self, request: Request) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Samples on the device, and their labels on the CPU. Nothing within a span waits for the device."""
        shape, batch = self._spec.shape, self.batch
        span = max(1, _SPAN_VALUES[self._device.type] // (batch * prod(shape))) * batch
        for start in range(0, request.total, span):
            inputs = request.take(span)
            with deterministic_mode(self._device, user_code=self._spec.generator is not None), torch.no_grad():
                batches = self._batches(request.filled(inputs, batch), batch)
                samples = torch.empty(len(batches), batch, *shape, dtype=self.dtype, device=self._device)
                for index, each in enumerate(batches):
                    made = self._generate(each, key_of(request.seed, f"batch {start // batch + index}"))
                    if self._spec.pixels:
                        made = made.add(1).mul_(127.5).round_().clamp_(0, 255)
                    samples[index].view(made.shape).copy_(made)
            yield samples.flatten(0, 1)[: len(inputs.latents)], inputs.labels

    @abstractmethod
    def tensors(self) -> State:
        """The weights and statistics in use, under the plain module's names."""

    @abstractmethod
    def _generate(self, inputs: Inputs, seed: int) -> Tensor:
        """The generator's output for one full batch. `seed` is for any noise that it draws."""

    def _batches(self, inputs: Inputs, batch: int) -> list[Inputs]:
        """The inputs on the device, in batches."""
        latents = inputs.latents.to(self._device).split(batch)
        if inputs.labels is None:
            return [Inputs(each, None) for each in latents]
        return list(map(Inputs, latents, inputs.labels.to(self._device).split(batch)))

    def _calibration_request(self) -> Request:
        """The trained generator's running statistics do not fit the averaged weights, so these inputs measure them."""
        return Request(self._spec, _CALIBRATION_LATENTS // self._module_batch * self._module_batch, _CALIBRATION_SEED)


class BuiltInRenderer(Renderer):
    """Runs the engine's ops. It builds no module and uses no global random generator."""

    def __init__(self, spec: RunSpec, state: State, device: torch.device, backend: str) -> None:
        super().__init__(spec, device)
        self._backend = backend
        self._room = _MAP_VALUES[device.type] // largest_map(spec)  # images
        self.batch = min(max(_LEAST_BATCH, self._room - self._room % _LEAST_BATCH), _LARGEST_BATCH[device.type])
        self._tensors = {
            name.removeprefix(GENERATOR): state.get(AVERAGE + name, tensor).to(device)
            for name, tensor in state.items()
            if name.startswith(GENERATOR)
        }
        if spec.config.ema:
            self._calibrate()

    def tensors(self) -> State:
        return self._tensors

    def _generate(self, inputs: Inputs, seed: int) -> Tensor:
        # Two blocks, because oneDNN takes a lone one in a layout that is nearly twice as slow.
        return self._sampler(self._joined(inputs).unflatten(0, (2, -1)))

    @cached_property
    def _sampler(self) -> Sampler:
        ops = Ops() if self._backend in ("torch", "reference") else planned_ops(self._device)
        return Sampler(self._spec, self._tensors, ops)

    def _calibrate(self) -> None:
        request = self._calibration_request()
        (inputs,) = self._batches(request.take(request.total), request.total)
        batches = self._joined(inputs).unflatten(0, (-1, self._module_batch))
        at_once = max(1, self._room // self._module_batch)
        self._tensors |= measure_statistics(self._spec, self._tensors, batches, at_once)

    def _joined(self, inputs: Inputs) -> Tensor:
        latents, labels = inputs
        return latents if labels is None else append_labels(latents, labels, len(self._spec.classes))


class OwnRenderer(Renderer):
    """Calls a copy of the user's module, which may draw from the global generators and may change its own buffers."""

    def __init__(self, spec: RunSpec, trained: nn.Module, state: State, device: torch.device) -> None:
        super().__init__(spec, device)
        self.batch = self._module_batch
        self._module = copy_of(trained, device)
        if spec.config.ema:
            copy_into(weights_of(self._module), state, AVERAGE + GENERATOR)
            self._calibrate()

    def tensors(self) -> State:
        return tensors_of(self._module)

    def _generate(self, inputs: Inputs, seed: int) -> Tensor:
        with seeded(seed, self._device), restoring(self._module):
            return self._module(*network_inputs(*inputs))

    def _calibrate(self) -> None:
        module, original, request = self._module, self._spec.generator, self._calibration_request()
        assert original is not None
        module.train()  # A user's override may return nothing.
        for layer, given in zip(module.modules(), original.modules(), strict=True):
            layer.training = given.training  # a layer that the user froze stays so
        norms = (layer for layer in module.modules() if getattr(layer, "track_running_stats", False))
        momenta = {norm: norm.momentum for norm in norms}
        with seeded(_CALIBRATION_SEED, self._device):
            for seen, inputs in enumerate(self._batches(request.take(request.total), self.batch)):
                for norm in momenta:
                    norm.momentum = 1 / (seen + 1)  # type: ignore[assignment]  # a plain mean over the batches
                module(*network_inputs(*inputs))
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        module.eval()
