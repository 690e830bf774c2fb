"""What comes before and after the discriminators' convolutions: their input, and the linear layer to the logit."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..method.inputs import Inputs
from ..models.conditioning import one_hot
from .access import Filters, Output
from .activations import Activation, prescaled, store
from .convolutions import sum_of_images
from .cpu.chunks import ALL
from .layout import as_map


class Projection(NamedTuple):
    """A conditional head's weight for an image is the plain head's plus the embedding of the image's label."""

    embedding: Filters  # [G, classes, C]
    labels: Tensor  # int64 [G, B], the same in every block


def pack_inputs(inputs: Inputs, out: Output) -> None:
    """Mix and augment the images, and write each block into a map. A shared batch goes to every discriminator."""
    for block, images in enumerate(inputs.blocks()):
        out[:, block] = as_map(images)


def linear_head(
    weight: Filters, bias: Tensor, last: Activation, logits: Output, delta: Output, projection: Projection | None = None
) -> None:
    """From the last layer's activations, a weight [G, H, W, C] and a bias [G]: logits [G, S, B], and the last δ."""
    assert last.activations is not None
    by_pixel = last.activations @ weight[:, None, ..., None]  # [G, S, H, W, B, 1]
    logits.copy_(by_pixel.sum((2, 3, 5), dtype=bias.dtype) + bias[:, None, None])
    weight = weight[:, None, :, :, None]
    if projection is not None:
        embedded = projection.embedding.take_along_dim(projection.labels[..., None], 1)[:, None]  # [G, 1, B, C]
        logits += (last.activations.sum((2, 3), dtype=bias.dtype) * embedded).sum(-1)
        weight = weight + embedded[:, :, None, None]
    store(delta, ALL, prescaled(weight, last), last)


def linear_head_gradient(
    activations: Tensor, scale: Tensor, bias_scale: Tensor, weight_out: Output, bias_out: Output
) -> None:
    """An image counts `scale` [G, S, B] times in the weight's gradient, and `bias_scale` times in the bias's."""
    sum_of_images(activations, scale, weight_out)
    torch.sum(bias_scale, (1, 2), out=bias_out)


def embedding_gradient(activations: Tensor, scale: Tensor, labels: Tensor, out: Output) -> None:
    """Write [G, classes, C]: each class's sum of its images' pixels, in which an image counts `scale` times."""
    pooled = (activations.sum((2, 3), dtype=out.dtype) * scale[..., None]).sum(1)  # [G, B, C]
    out.copy_(one_hot(labels, out.shape[1], out).mT @ pooled)
