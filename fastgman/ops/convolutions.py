"""The grouped 4×4, stride-2 convolution, its transpose and its weight gradient, which serve both networks.

Each joins a fine map [G, B, 2H, 2W, C] and a coarse one [G, B, H, W, K] through a weight [G, K, 4, 4, C].
"""

from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d, pad

from .gates import Gate, prescaled, store
from .layout import as_filters, as_groups, as_images, per_image
from .tiles import tiles

_THIN = 4  # up to this many fine channels, as in an image, the libraries need the work posed differently
_MOST_PARTS = 8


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
    """[G, K, 4, 4, C] -> [G, 2m·2m·C, m + 1, m + 1, K]: a filter for each pixel of a fine block of side 2m.

    m is 1, which gives the four phases (odd or even row and column). One channel takes 2, to fill 16 vector lanes.
    """
    m = 2 if weight.shape[-1] == 1 else 1
    padded = pad(weight, (0, 0, *(2 * m - 2,) * 4))
    taps = padded.unfold(2, 2 * m, 2).unfold(3, 2 * m, 2).flip(2, 3)  # [G, K, tap y, tap x, C, phase y, phase x]
    return taps.permute(0, 5, 6, 4, 2, 3, 1).flatten(1, 3).contiguous()


def _transpose_by_phases(coarse: Tensor, filters: Tensor) -> Tensor:
    """One forward convolution, which on a thin map is several times as fast as the library's transpose."""
    groups, batch, height, width, _ = coarse.shape
    m = filters.shape[2] - 1
    blocks = as_groups(conv2d(as_images(coarse), as_filters(filters), None, m, m, groups=groups), groups)
    interleaved = blocks.unflatten(-1, (2 * m, -1)).transpose(3, 4)
    return interleaved.reshape(groups, batch, 2 * (height + m), 2 * (width + m), -1)[
        :, :, 2 * m - 1 : -1, 2 * m - 1 : -1
    ]


def weight_gradient(fine: Tensor, coarse: Tensor, out: Tensor, scale: Tensor | None = None) -> None:
    """Write the weight's gradient, in which an image counts `scale` [G, B] times."""
    by_patches = fine.device.type == "cpu" and fine.dtype == torch.bfloat16 and fine.shape[-1] > _THIN
    scale = None if scale is None else per_image(scale.to(coarse.dtype))
    out.zero_()
    for tile in tiles(fine, out):
        x, delta = fine[tile], coarse[tile]
        if scale is not None:  # on whichever is smaller
            x, delta = (x * scale[tile], delta) if x.numel() < delta.numel() else (x, delta * scale[tile])
        for part in _gradient_by_patches(x, delta).unbind(1) if by_patches else [_gradient(x, delta)]:
            out[tile[0]].add_(part)


def bias_gradient(coarse: Tensor, scale: Tensor, out: Tensor) -> None:
    """Write the gradient [G, K] of the coarse side's bias, in which an image counts `scale` [G, B] times."""
    by_position = scale[:, None].to(coarse.dtype) @ coarse.flatten(2)
    torch.sum(by_position.view(len(out), -1, out.shape[1]), 1, dtype=out.dtype, out=out)


def _gradient(fine: Tensor, coarse: Tensor) -> Tensor:
    groups = len(fine)
    weight = fine.new_empty(groups, coarse.shape[-1], 4, 4, fine.shape[-1])  # only its shape and layout are read
    _, filters, _ = torch.ops.aten.convolution_backward.default(
        as_images(coarse), as_images(fine), as_filters(weight), None,
        [2, 2], [1, 1], [1, 1], False, [0, 0], groups, [False, True, False],
    )  # fmt: skip
    return filters.permute(0, 2, 3, 1).unflatten(0, (groups, -1))


def _gradient_by_patches(fine: Tensor, coarse: Tensor) -> Tensor:
    """Matrix products with the unfolded 4×4 patches, which beat oneDNN's own weight gradient in bf16.

    Returns partial sums [G, parts, K, 4, 4, C].
    """
    groups, channels, rows = len(fine), fine.shape[-1], coarse[0, ..., 0].numel()
    patches = pad(fine, (0, 0, 1, 1, 1, 1)).flatten(3).unfold(2, 4, 2).unfold(3, 4 * channels, 2 * channels)
    # Each thread multiplies the patches that it has unfolded. Where cores share no cache, that halves the time.
    parts = gcd(rows, torch.get_num_threads(), _MOST_PARTS) if groups == 1 else 1
    deltas = coarse.reshape(groups * parts, rows // parts, -1)
    products = deltas.mT @ patches.reshape(groups * parts, -1, 16 * channels)
    return products.view(groups, parts, -1, 4, 4, channels)
