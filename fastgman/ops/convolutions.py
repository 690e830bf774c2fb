"""The grouped 4×4, stride-2 convolution, its transpose and its weight gradient, which serve both networks.

Each joins a fine map [G, B, 2H, 2W, C] and a coarse one [G, B, H, W, K] through a weight [G, K, 4, 4, C].
"""

import torch
from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d, pad

from .gates import Gate, prescaled, store
from .layout import as_filters, as_groups, as_images, per_image
from .tiles import tiles

_THIN = 4  # up to this many fine channels, as in an image, the libraries need the work posed differently


def conv(fine: Tensor, weight: Tensor, out: Tensor, bias: Tensor | None = None, gate: Gate | None = None) -> None:
    """Fine to coarse, then the bias [G, K] and the gate."""
    weight, bias = prescaled(weight, gate), None if bias is None else prescaled(bias, gate)
    for tile in tiles(fine, weight):
        x, offsets = fine[tile], None if bias is None else bias[tile[0]].flatten()
        y = conv2d(as_images(x), as_filters(weight[tile[0]]), offsets, 2, 1, groups=len(x))
        store(out, tile, as_groups(y, len(x)), gate)


def conv_transpose(coarse: Tensor, weight: Tensor, out: Tensor, gate: Gate | None = None) -> None:
    """Coarse to fine, then the gate."""
    weight = prescaled(weight, gate)
    thin = weight.shape[-1] <= _THIN
    transpose, filters = (_transpose_by_phases, _phase_filters(weight)) if thin else (_transpose, weight)
    for tile in tiles(out, weight):
        store(out, tile, transpose(coarse[tile], filters[tile[0]]), gate)


def _transpose(coarse: Tensor, weight: Tensor) -> Tensor:
    return as_groups(
        conv_transpose2d(as_images(coarse), as_filters(weight), None, 2, 1, groups=len(coarse)), len(coarse)
    )


def _phase_filters(weight: Tensor) -> Tensor:
    """[G, K, 4, 4, C] -> [G, 4C, 2, 2, K]: a 2×2 filter for each phase (odd or even row and column) of the fine map."""
    taps = weight.unflatten(3, (2, 2)).unflatten(2, (2, 2)).flip(2, 4)  # [G, K, tap y, phase y, tap x, phase x, C]
    return taps.permute(0, 3, 5, 6, 2, 4, 1).flatten(1, 3).contiguous()


def _transpose_by_phases(coarse: Tensor, filters: Tensor) -> Tensor:
    """One forward convolution, which on a thin map is four times as fast as the library's transpose."""
    groups, batch, height, width, _ = coarse.shape
    phases = as_groups(conv2d(as_images(coarse), as_filters(filters), None, 1, 1, groups=groups), groups)
    interleaved = phases.unflatten(-1, (2, -1)).transpose(3, 4)
    return interleaved.reshape(groups, batch, 2 * height + 2, 2 * width + 2, -1)[:, :, 1:-1, 1:-1]


def weight_gradient(
    fine: Tensor, coarse: Tensor, out: Tensor, scale: Tensor | None = None, bias_out: Tensor | None = None
) -> None:
    """Write the gradients of the weight and of the coarse side's bias [G, K]. An image counts `scale` [G, B] times."""
    by_patches = fine.device.type == "cpu" and fine.dtype == torch.bfloat16 and fine.shape[-1] > _THIN
    scale = None if scale is None else per_image(scale.to(coarse.dtype))
    out.zero_()
    if bias_out is not None:
        bias_out.zero_()
    for tile in tiles(fine, out):
        delta = coarse[tile] if scale is None else coarse[tile] * scale[tile]
        out[tile[0]].add_((_gradient_by_patches if by_patches else _gradient)(fine[tile], delta))
        if bias_out is not None:
            bias_out[tile[0]].add_(delta.sum((1, 2, 3)))


def _gradient(fine: Tensor, coarse: Tensor) -> Tensor:
    groups = len(fine)
    weight = fine.new_empty(groups, coarse.shape[-1], 4, 4, fine.shape[-1])  # only its shape and layout are read
    _, filters, _ = torch.ops.aten.convolution_backward.default(
        as_images(coarse), as_images(fine), as_filters(weight), None,
        [2, 2], [1, 1], [1, 1], False, [0, 0], groups, [False, True, False],
    )  # fmt: skip
    return filters.permute(0, 2, 3, 1).unflatten(0, (groups, -1))


def _gradient_by_patches(fine: Tensor, coarse: Tensor) -> Tensor:
    """One matrix product with the unfolded 4×4 patches, which beats oneDNN's own weight gradient in bf16."""
    groups, channels = len(fine), fine.shape[-1]
    patches = pad(fine, (0, 0, 1, 1, 1, 1)).flatten(3).unfold(2, 4, 2).unfold(3, 4 * channels, 2 * channels)
    product = coarse.flatten(1, 3).mT @ patches.reshape(groups, -1, 16 * channels)
    return product.unflatten(-1, (4, 4, channels))
