"""What comes before and after the discriminators' convolutions: their input, and the linear layer to the logit."""

import torch
from torch import Tensor

from .access import Filters, Output
from .activations import Activation, prescaled, store
from .convolutions import sum_of_images
from .cpu.chunks import ALL
from .layout import as_map


def pack_inputs(blocks: tuple[Tensor, ...], out: Output) -> None:
    """Write images [N or 1, B, C, H, W] into each block of a map. A shared batch goes to every discriminator."""
    for block, images in enumerate(blocks):
        out[:, block] = as_map(images)


def linear_head(weight: Filters, bias: Tensor, activation: Activation, logits: Output, delta: Output) -> None:
    """From the last layer's activations, a weight [G, H, W, C] and a bias [G]: logits [G, S, B], and the last δ."""
    assert activation.activations is not None
    by_pixel = activation.activations @ weight[:, None, ..., None]  # [G, S, H, W, B, 1]
    logits.copy_(by_pixel.sum((2, 3, 5), dtype=bias.dtype) + bias[:, None, None])
    store(delta, ALL, prescaled(weight[:, None, :, :, None], activation), activation)


def linear_head_gradient(
    activations: Tensor, scale: Tensor, bias_scale: Tensor, weight_out: Output, bias_out: Output
) -> None:
    """An image counts `scale` [G, S, B] times in the weight's gradient, and `bias_scale` times in the bias's."""
    sum_of_images(activations, scale, weight_out)
    torch.sum(bias_scale, (1, 2), out=bias_out)
