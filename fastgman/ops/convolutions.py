"""The grouped 4×4, stride-2 convolution, its transpose and its weight gradient, which serve both networks.

Each joins maps `hi_res` [G, S, 2H, 2W, B, C] and `lo_res` [G, S, H, W, B, K] through a weight [G, K, 4, 4, C].
`looped` makes one library call for each group, which cuDNN can do faster than a grouped one.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .access import Filters, Output
from .activations import Activation, prescaled, store
from .cpu.chunks import ALL, chunks, suits_patches
from .cpu.conv_layout import ConvLayout
from .layout import per_image

_THIN = 4  # up to this many output channels, as in an image, the libraries' transpose is at its worst


def conv(
    hi_res: Tensor,
    weight: Filters,
    out: Output,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    *,
    looped: bool = False,
) -> None:
    """Halve the resolution, add the bias [G, K], and apply the activation."""
    weight = prescaled(weight, activation)
    bias = None if bias is None else prescaled(bias, activation)
    if suits_patches(hi_res, out) and not looped:
        patches, filters = _patches(hi_res).mT, weight.flatten(2).mT
        y = patches @ filters if bias is None else torch.baddbmm(bias[:, None], patches, filters)
        store(out, ALL, y.view(out.shape), activation)
        return
    for chunk in chunks(hi_res, out, looped):
        x, groups = hi_res[chunk], chunk[0]
        y = ConvLayout.of(x).convolve(x, weight[groups], None if bias is None else bias[groups], stride=2, padding=1)
        store(out, chunk, y, activation)


def _patches(hi_res: Tensor) -> Tensor:
    """A map of one channel -> [G, 16, S·H·W·B]: what each tap reads for each row of the output."""
    windows = pad(hi_res[..., 0], (0, 0, 1, 1, 1, 1)).unfold(2, 4, 2).unfold(3, 4, 2)
    return windows.permute(0, 5, 6, 1, 2, 3, 4).reshape(len(hi_res), 16, -1)


def conv_transpose(
    lo_res: Tensor, weight: Filters, out: Output, activation: Activation | None = None, *, looped: bool = False
) -> None:
    """Double the resolution, and apply the activation."""
    weight = prescaled(weight, activation)
    thin = weight.shape[-1] <= _THIN
    transpose, filters = (_transpose_by_phases, _phase_filters(weight)) if thin else (_transpose, weight)
    for chunk in chunks(out, lo_res, looped):
        store(out, chunk, transpose(lo_res[chunk], filters[chunk[0]]), activation)


def _transpose(lo_res: Tensor, weight: Tensor) -> Tensor:
    return ConvLayout.of(lo_res).convolve(lo_res, weight, None, 2, 1, transposed=True)


def _phase_filters(weight: Tensor) -> Tensor:
    """[G, K, 4, 4, C] -> [G, 2m·2m·C, m + 1, m + 1, K]: a filter for each pixel of an output square of side 2m.

    m is 1, which gives the four phases (odd or even row and column). One channel takes 2, to fill 16 vector lanes.
    """
    m = 2 if weight.shape[-1] == 1 else 1
    padded = pad(weight, (0, 0, *(2 * m - 2,) * 4))
    taps = padded.unfold(2, 2 * m, 2).unfold(3, 2 * m, 2).flip(2, 3)  # [G, K, tap y, tap x, C, phase y, phase x]
    return taps.permute(0, 5, 6, 4, 2, 3, 1).flatten(1, 3).contiguous()


def _transpose_by_phases(lo_res: Tensor, filters: Tensor) -> Tensor:
    """One forward convolution, which on a thin map is several times as fast as the library's transpose."""
    m = filters.shape[2] - 1
    squares = ConvLayout.of(lo_res).convolve(lo_res, filters, None, m, m).unflatten(-1, (2 * m, 2 * m, -1))
    padded = squares.permute(0, 1, 2, 5, 3, 6, 4, 7).contiguous().flatten(4, 5).flatten(2, 3)
    return padded[:, :, 2 * m - 1 : -1, 2 * m - 1 : -1]


def weight_gradient(
    hi_res: Tensor,
    lo_res: Tensor,
    out: Output,
    scale: Tensor | None = None,
    bias_scale: Tensor | None = None,
    bias_out: Output | None = None,
    *,
    looped: bool = False,
) -> None:
    """Write the weight's gradient, and the bias's. In them an image counts `scale` and `bias_scale` [G, S, B] times."""
    if bias_scale is not None and bias_out is not None:
        sum_of_images(lo_res, bias_scale, bias_out)
    if suits_patches(hi_res, lo_res) and not looped:
        scaled = hi_res if scale is None else hi_res * per_image(scale.to(hi_res.dtype))
        out.flatten(2).copy_((_patches(scaled) @ lo_res.flatten(1, -2)).mT)
        return
    scales_lo_res = lo_res.numel() < hi_res.numel()  # either map will do, and the smaller costs less
    if scale is not None:  # repeated for each channel, so that a CPU multiplies in long runs
        channels = (lo_res if scales_lo_res else hi_res).shape[-1]
        scale = per_image(scale.to(hi_res.dtype)).repeat(1, 1, 1, 1, 1, channels)
    out.zero_()
    for chunk in chunks(hi_res, lo_res, looped):
        x, y = hi_res[chunk], lo_res[chunk]
        if scale is not None:
            x, y = (x, y * scale[chunk]) if scales_lo_res else (x * scale[chunk], y)
        out[chunk[0]].add_(ConvLayout.of(x).weight_gradient(x, y))


def sum_of_images(x: Tensor, scale: Tensor, out: Tensor) -> None:
    """Write the sum of a map's images, each `scale` [G, S, B] times: [G, H, W, C], or [G, C] over the pixels too."""
    by_block = scale.to(x.dtype)[:, :, None, None, None] @ x  # [G, S, H, W, 1, C]
    torch.sum(by_block, (1, 4) if out.dim() == 4 else (1, 2, 3, 4), dtype=out.dtype, out=out)
