"""The generator, with its backward pass written out."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..architecture import BASE_SIDE, Architecture
from ..ops import Ops
from ..ops.layout import as_images, as_map
from ..state import GENERATOR, State
from .flat import CHANNELS_LAST, FlatWeights, Slot


class _Block(NamedTuple):
    """Batch norm, ReLU and a transposed convolution, with the maps on their coarse side."""

    gain: Slot
    shift: Slot
    conv: Slot
    running: Tensor  # [2, C]: mean and variance
    statistics: Tensor  # [2, C]: the batch's mean and inverse deviation
    x: Tensor
    activations: Tensor
    delta: Tensor


class Generator:
    def __init__(self, architecture: Architecture, flat: FlatWeights, ops: Ops) -> None:
        def reserve(name: str, shape: tuple[int, ...], order: tuple[int, ...] | None = None) -> Slot:
            return flat.reserve([GENERATOR + name], shape, order)

        config, layers = architecture.config, architecture.generator_layers
        self._ops = ops
        self._project = reserve("project.weight", (config.width, BASE_SIDE, BASE_SIDE, config.latent_dim), (1, 2, 0, 3))
        self._blocks = [
            _Block(
                reserve(f"norm{k}.weight", (coarse,)),
                reserve(f"norm{k}.bias", (coarse,)),
                reserve(f"conv{k}.weight", (coarse, fine, 4, 4), CHANNELS_LAST),
                *(flat.zeros(2, coarse) for _ in range(2)),
                *(flat.feature_map(1, config.batches, config.batch_size, side, coarse) for _ in range(3)),
            )
            for k, (fine, coarse, side) in enumerate(layers)
        ]
        self._bias = reserve(f"conv{len(layers) - 1}.bias", (architecture.channels,))
        self._pixels = flat.feature_map(1, config.batches, config.batch_size, architecture.side, architecture.channels)

    def buffers(self) -> State:
        return {
            f"{GENERATOR}norm{k}.running_{name}": statistic
            for k, block in enumerate(self._blocks)
            for name, statistic in zip(("mean", "var"), block.running, strict=True)
        }

    def forward(self, latents: Tensor, trains: bool) -> Tensor:
        """[M, latent_dim] -> [S, B, C, H, W]. `backward` may follow a pass that `trains`, and here any other."""
        ops, blocks = self._ops, self._blocks
        self._latents = latents.to(self._pixels.dtype)
        first = blocks[0].x[0].movedim(3, 1)  # [S, B, 4, 4, C]
        first.copy_((self._latents @ self._project.rounded.flatten(0, 3).T).view(first.shape))
        for block, out in zip(blocks, [*(block.x for block in blocks[1:]), self._pixels], strict=True):
            gain, shift = block.gain.weight[0], block.shift.weight[0]
            ops.norm_relu(block.x, gain, shift, block.running, block.activations, block.statistics)
            ops.conv_transpose(block.activations, block.conv.rounded, out)
        # In the weights' dtype: bf16 would round 1 - tanh² to 0 early, and the background would stop learning.
        bias = self._bias.weight.repeat(self._pixels.shape[-2], 1)  # for each image, so that a CPU adds in long runs
        self._images = (self._pixels[0] + bias).tanh_()
        return as_images(self._images)

    def backward(self, image_gradient: Tensor) -> None:
        """Write the weights' gradients, from that of the last images [S, B, C, H, W]."""
        ops = self._ops
        delta = torch.ops.aten.tanh_backward.default(as_map(image_gradient), self._images)
        torch.sum(delta, (0, 1, 2, 3), out=self._bias.gradient[0])
        delta = self._pixels.copy_(delta)
        for block in reversed(self._blocks):
            ops.weight_gradient(delta, block.activations, block.conv.gradient)
            ops.conv(delta, block.conv.rounded, block.delta)
            delta = block.delta
            ops.norm_relu_backward(
                delta, block.x, block.activations, block.statistics,
                block.gain.weight[0], block.gain.gradient[0], block.shift.gradient[0],
            )  # fmt: skip
        self._project.gradient.flatten(0, 3).copy_(
            delta[0].movedim(3, 1).reshape(len(self._latents), -1).T @ self._latents
        )
