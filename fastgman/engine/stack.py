"""Discriminators of one shape as grouped convolutions, with one backward pass for all players.

A discriminator has no batch norm, so its images do not interact. One backward pass from a cotangent of 1 on every
logit gives δ = ∂logit/∂(pre-activation) for each image. Any loss of the logits then only weighs the images, each by the
derivative s of that loss by its logit.

It is also piecewise linear, so a penalty on ∂logit/∂image needs no second backward pass. The penalty's derivative u
goes forward through the same weights and open units, and a layer's whole gradient is that of inputs s·a + u.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..models.layers import Layer
from ..ops import Ops
from ..ops.activations import Activation
from ..ops.bank_ends import Projection
from .flat import CHANNELS_LAST, Slot

_ALL = slice(None)


def stack_layout(layers: Sequence[Layer], classes: int = 0) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
    """Each weight's name, its shape in torch.nn's order of elements, and the order in which those axes are stored."""
    layout: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {}
    for k, (inputs, outputs, _) in enumerate(layers):
        layout[f"conv{k}.weight"] = (outputs, inputs, 4, 4), CHANNELS_LAST
        layout[f"conv{k}.bias"] = (outputs,), (0,)
    _, channels, size = layers[-1]
    layout["head.weight"] = (1, channels, *size), CHANNELS_LAST
    layout["head.bias"] = (1,), (0,)
    if classes:
        layout["head.embedding"] = (classes, channels), (0, 1)
    return layout


class Stack:
    """G discriminators, each on up to S blocks of B images."""

    def __init__(
        self,
        layers: Sequence[Layer],
        slots: dict[str, Slot],
        activation: Activation,
        new_map: Callable[[tuple[int, int], int], Tensor],
        ops: Ops,
    ) -> None:
        """`activation` has the slope and dropout's scale. `new_map(size, channels)` makes a map."""
        self._ops, self._activation, self._slots = ops, activation, slots
        self._convs = [(slots[f"conv{k}.weight"], slots[f"conv{k}.bias"]) for k in range(len(layers))]
        self._buffers = [(new_map(size, channels), new_map(size, channels)) for _, channels, size in layers]

    def forward(self, images: Tensor, masks: Sequence[Tensor], logits: Tensor, labels: Tensor | None = None) -> None:
        """From a map of images and any labels [G, B], write the logits [G, S, B]. `masks` may be empty."""
        blocks = slice(images.shape[1])
        self._inputs = [images, *(outputs[:, blocks] for outputs, _ in self._buffers)]  # of the head too
        self._deltas = [deltas[:, blocks] for _, deltas in self._buffers]
        self._labels = labels
        if masks:
            self._activations = [self._activation._replace(keep=keep) for keep in masks]
        else:
            self._activations = [Activation(self._activation.slope)] * len(self._convs)

        for k, (conv, bias) in enumerate(self._convs):
            x, y = self._inputs[k : k + 2]
            self._ops.conv(x, conv.compute_weight, y, bias.compute_weight, self._activations[k])
        weight, bias_of_head = self._slots["head.weight"].compute_weight[:, 0], self._slots["head.bias"].weight[:, 0]
        projection = None if labels is None else Projection(self._slots["head.embedding"].compute_weight, labels)
        last = self._derivative(len(self._convs) - 1, _ALL)
        self._ops.linear_head(weight, bias_of_head, last, logits, self._deltas[-1], projection)

    def backward(self, blocks: slice = _ALL) -> None:
        """Find δ at every layer, from that of the last."""
        deltas = [delta[:, blocks] for delta in self._deltas]
        for k in range(len(self._convs) - 1, 0, -1):
            weight = self._convs[k][0].compute_weight
            self._ops.conv_transpose(deltas[k], weight, deltas[k - 1], self._derivative(k - 1, blocks))

    def image_gradients(self, blocks: slice, out: Tensor) -> None:
        """Write ∂logit/∂image for some of the blocks that `backward` covered."""
        self._ops.conv_transpose(self._deltas[0][:, blocks], self._convs[0][0].compute_weight, out)

    def add_penalty(self, u: Tensor, d_logits: Tensor | None, blocks: slice) -> None:
        """On these blocks, turn each layer's stored input a into s·a + u.

        Mixed images have no loss but the penalty, and so no s. For them `u` must already be in place of the images.
        """
        for k, (conv, _) in enumerate(self._convs):
            outputs = self._inputs[k + 1][:, blocks]
            pushed = outputs if d_logits is None else torch.empty_like(outputs)
            self._ops.conv(u, conv.compute_weight, pushed, None, self._derivative(k, blocks))
            if d_logits is not None:
                self._ops.scale_add(self._inputs[k][:, blocks], d_logits, u)
            u = pushed
        if d_logits is not None:
            self._ops.scale_add(self._inputs[-1][:, blocks], d_logits, u)

    def weight_gradients(self, scale: Tensor, bias_scale: Tensor | None = None) -> None:
        """Write the gradients, in which an image counts `scale` [G, S, B] times, or for a bias `bias_scale`."""
        bias_scale = scale if bias_scale is None else bias_scale
        for k, (conv, bias) in enumerate(self._convs):
            self._ops.weight_gradient(self._inputs[k], self._deltas[k], conv.gradient, scale, bias_scale, bias.gradient)
        weight_out, bias_out = (self._slots[name].gradient[:, 0] for name in ("head.weight", "head.bias"))
        self._ops.linear_head_gradient(self._inputs[-1], scale, bias_scale, weight_out, bias_out)
        if self._labels is not None:
            self._ops.embedding_gradient(self._inputs[-1], scale, self._labels, self._slots["head.embedding"].gradient)

    def _derivative(self, layer: int, blocks: slice) -> Activation:
        """A layer's activation, with each unit as open as it was in the forward pass."""
        activation = self._activations[layer]
        keep = None if activation.keep is None else activation.keep[:, blocks]
        return activation._replace(keep=keep, activations=self._inputs[layer + 1][:, blocks])
