"""Discriminators of one shape as grouped convolutions, with one backward sweep for all players.

A discriminator has no batch norm, so its images do not interact. One sweep from a cotangent of 1 on every logit gives
δ = ∂logit/∂(pre-activation) for each image. Any loss of the logits then only weighs the images: by s for the
discriminator's own weights, and by g for the generator.
"""

import torch
from torch import Tensor

from ..architecture import Architecture, Family
from ..ops import Ops
from ..ops.gates import Gate
from .flat import CHANNELS_LAST, FlatWeights, Slot


class Stack:
    """The G members of a family, each on R images."""

    def __init__(self, architecture: Architecture, family: Family, rows: int, flat: FlatWeights, ops: Ops) -> None:
        def reserve(name: str, shape: tuple[int, ...], order: tuple[int, ...] | None = None) -> Slot:
            return flat.reserve([f"discriminators.{index}.{name}" for index in family.members], shape, order)

        def maps() -> list[Tensor]:
            return [flat.feature_map(len(family.members), rows, side, channels) for _, channels, side in family.layers]

        self._ops, self._slope = ops, architecture.config.slope
        self._convs = [
            (reserve(f"conv{k}.weight", (coarse, fine, 4, 4), CHANNELS_LAST), reserve(f"conv{k}.bias", (coarse,)))
            for k, (fine, coarse, _) in enumerate(family.layers)
        ]
        _, channels, side = family.layers[-1]
        self._head = reserve("head.weight", (1, channels, side, side), CHANNELS_LAST)
        self._head_bias = reserve("head.bias", (1,))
        scales = [1 / (1 - rate) for rate in architecture.dropout_rates[family.rows]]
        self._dropout_scale = torch.tensor(scales, dtype=flat.dtype, device=flat.device)
        self._activations, self._deltas = maps(), maps()

    def forward(self, images: Tensor, masks: list[Tensor]) -> Tensor:
        """[G, R, H, W, C] -> logits [G, R]. `masks` has one for each layer, or is empty."""
        self._inputs = [images, *self._activations]
        self._gates = [Gate(self._slope, keep, self._dropout_scale) for keep in masks]
        self._gates = self._gates or [Gate(self._slope)] * len(self._convs)
        for k, (conv, bias) in enumerate(self._convs):
            self._ops.conv(self._inputs[k], conv.rounded, self._activations[k], bias.rounded, self._gates[k])
        return (self._head.rounded.flatten(2) @ self._activations[-1].flatten(2).mT)[:, 0] + self._head_bias.weight

    def sweep(self) -> None:
        """Find δ at every layer."""
        held = [gate._replace(activations=a) for gate, a in zip(self._gates, self._activations, strict=True)]
        self._ops.through_gate(self._head.rounded, self._deltas[-1], held[-1])
        for k in reversed(range(1, len(self._convs))):
            self._ops.conv_transpose(self._deltas[k], self._convs[k][0].rounded, self._deltas[k - 1], held[k - 1])

    def image_gradients(self, rows: slice, out: Tensor) -> None:
        """Write ∂logit/∂image for some of the images."""
        self._ops.conv_transpose(self._deltas[0][:, rows], self._convs[0][0].rounded, out)

    def weight_gradients(self, s: Tensor) -> None:
        """Write the gradients of a loss whose derivative by the logits is s [G, R]."""
        for k, (conv, bias) in enumerate(self._convs):
            self._ops.weight_gradient(self._inputs[k], self._deltas[k], conv.gradient, s, bias.gradient)
        features = self._activations[-1].flatten(2)
        self._head.gradient.flatten(2).copy_(s[:, None].to(features.dtype) @ features)
        torch.sum(s, 1, keepdim=True, out=self._head_bias.gradient)
