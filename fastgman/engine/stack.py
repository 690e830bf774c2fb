"""Discriminators of one shape as grouped convolutions, with one backward pass for all players.

A discriminator has no batch norm, so its images do not interact. One pass from a cotangent of 1 on every logit gives
δ = ∂logit/∂(pre-activation) for each image. Any loss of the logits then only weighs the images, each by the
derivative s of that loss by its logit.

It is also piecewise linear, so a penalty on ∂logit/∂image needs no second backward pass. The penalty's derivative u
goes forward through the same weights and open units, and a layer's whole gradient is that of inputs s·a + u.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..models.spec import Layer
from ..ops import Ops
from ..ops.activations import Activation
from ..ops.layout import per_image
from .flat import CHANNELS_LAST, Slot

_ALL = slice(None)


def stack_layout(layers: Sequence[Layer]) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
    """Each weight's name, its shape in torch.nn's order of elements, and the order in which those axes are stored."""
    layout: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {}
    for k, (hi_res, lo_res, _) in enumerate(layers):
        layout |= {f"conv{k}.weight": ((lo_res, hi_res, 4, 4), CHANNELS_LAST), f"conv{k}.bias": ((lo_res,), (0,))}
    _, channels, side = layers[-1]
    return layout | {"head.weight": ((1, channels, side, side), CHANNELS_LAST), "head.bias": ((1,), (0,))}


class Stack:
    """G discriminators, each on up to S blocks of B images."""

    def __init__(
        self,
        layers: Sequence[Layer],
        slots: dict[str, Slot],
        activation: Activation,
        new_map: Callable[[int, int], Tensor],
        ops: Ops,
    ) -> None:
        """`activation` has the slope and dropout's scale. `new_map(side, channels)` makes a map."""
        self._ops, self._activation = ops, activation
        self._convs = [(slots[f"conv{k}.weight"], slots[f"conv{k}.bias"]) for k in range(len(layers))]
        self._head, self._head_bias = slots["head.weight"], slots["head.bias"]
        self._buffers = [(new_map(side, channels), new_map(side, channels)) for _, channels, side in layers]

    def forward(self, images: Tensor, masks: Sequence[Tensor], logits: Tensor) -> None:
        """From a map of images, write the logits [G, S, B]. `masks` has one for each layer, or is empty."""
        blocks = slice(images.shape[1])
        self._inputs = [images, *(activations[:, blocks] for activations, _ in self._buffers)]  # of the head too
        self._deltas = [deltas[:, blocks] for _, deltas in self._buffers]
        self._activations = [self._activation._replace(keep=keep) for keep in masks] or [
            Activation(self._activation.slope)
        ] * len(self._convs)
        for k, (conv, bias) in enumerate(self._convs):
            self._ops.conv(
                self._inputs[k], conv.compute_weight, self._inputs[k + 1], bias.compute_weight, self._activations[k]
            )
        last = self._held(len(self._convs) - 1, _ALL)
        self._ops.linear_head(
            self._head.compute_weight[:, 0], self._head_bias.weight[:, 0], last, logits, self._deltas[-1]
        )

    def backward(self, blocks: slice = _ALL) -> None:
        """Find δ at every layer, from that of the last."""
        deltas = [delta[:, blocks] for delta in self._deltas]
        for k in range(len(self._convs) - 1, 0, -1):
            self._ops.conv_transpose(
                deltas[k], self._convs[k][0].compute_weight, deltas[k - 1], self._held(k - 1, blocks)
            )

    def image_gradients(self, blocks: slice, out: Tensor) -> None:
        """Write ∂logit/∂image for some of the blocks that `backward` covered."""
        self._ops.conv_transpose(self._deltas[0][:, blocks], self._convs[0][0].compute_weight, out)

    def weight_gradients(self, s: Tensor, u: Tensor | None = None, blocks: slice = _ALL) -> None:
        """Write the gradients of a loss with derivatives s [G, S, B] by the logits and u by ∂logit/∂image of `blocks`.

        Blocks past the end of s have no loss but the penalty. With u, the stored images and activations are used up.
        """
        scale = s
        if u is not None:
            self._push(u, per_image(s[:, blocks].to(u.dtype)) if blocks.start < s.shape[1] else None, blocks)
            s = pad(s, (0, 0, 0, self._inputs[0].shape[1] - s.shape[1]))
            scale = s.clone()
            scale[:, blocks].fill_(1)
        for k, (conv, bias) in enumerate(self._convs):
            self._ops.weight_gradient(self._inputs[k], self._deltas[k], conv.gradient, scale, s, bias.gradient)
        head = self._head.gradient[:, 0], self._head_bias.gradient[:, 0]
        self._ops.linear_head_gradient(self._inputs[-1], scale, s, *head)

    def _push(self, u: Tensor, s: Tensor | None, blocks: slice) -> None:
        """Turn each layer's input a into s·a + u. With no s, u is written straight over it."""
        if s is None:
            self._inputs[0][:, blocks] = u
        for k, inputs in enumerate(self._inputs):
            if s is not None:
                torch.addcmul(u, s, inputs[:, blocks], out=inputs[:, blocks])
            if k < len(self._convs):
                activation = self._held(k, blocks)
                assert activation.activations is not None
                pushed = activation.activations if s is None else torch.empty_like(activation.activations)
                self._ops.conv(u, self._convs[k][0].compute_weight, pushed, None, activation)
                u = pushed

    def _held(self, layer: int, blocks: slice) -> Activation:
        activation = self._activations[layer]
        keep = None if activation.keep is None else activation.keep[:, blocks]
        return activation._replace(keep=keep, activations=self._inputs[layer + 1][:, blocks])
