"""Calling a user's network on made-up inputs, to learn about it before the first step."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ...config.settings import Config
from ...models.conditioning import network_inputs
from ...models.networks import copy_of
from ...models.spec import RunSpec


class Probe(NamedTuple):
    """A network, and the input that a step gives it. Only copies of the module are called."""

    name: str  # for messages
    module: nn.Module
    shape: tuple[int, ...]  # [B, ...]
    device: torch.device
    classes: int = 0  # with any, the network also gets labels
    tracked: bool = True  # whether autograd follows the input, as it does samples and not latents

    def copy(self) -> nn.Module:
        return copy_of(self.module, self.device)

    def inputs(self) -> tuple[Tensor, ...]:
        """Drawn from torch's global generator. A module may change them in place."""
        uniform = torch.rand(self.shape, device=self.device, dtype=torch.float32, requires_grad=self.tracked)
        # From the last class down, which an embedding that is too small lacks.
        labels = (-1 - torch.arange(self.shape[0], device=self.device)) % self.classes if self.classes else None
        return network_inputs(2 * uniform - 1, labels)


def generator_probe(generator: nn.Module, config: Config, classes: int, device: torch.device) -> Probe:
    shape = (config.images_per_step, config.latent_dim)
    return Probe("the generator", generator, shape, device, classes, tracked=False)


def discriminator_probes(spec: RunSpec, device: torch.device) -> list[Probe]:
    shape = (spec.config.batch_size, *spec.shape)
    members = enumerate(spec.discriminators or ())
    return [Probe(f"discriminator {index}", member, shape, device, len(spec.classes)) for index, member in members]


def nodes_behind(output: Tensor) -> Iterator[Node]:
    """The nodes of a tensor's autograd graph, the nearest first."""
    waiting, seen = deque([output.grad_fn]), set()
    while waiting:
        node = waiting.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
            yield node


def weights_behind(output: Tensor) -> list[Tensor]:
    """The leaves that a tensor's gradient would reach, the nearest first."""
    return [node.variable for node in nodes_behind(output) if hasattr(node, "variable")]
