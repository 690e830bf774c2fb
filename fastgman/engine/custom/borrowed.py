"""Lending the engine's transposed convolution to the layers of a user's generator that compute the same thing."""

from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import Ops
from ...ops.layout import as_images, as_map

_OURS = {"kernel_size": (4, 4), "stride": (2, 2), "padding": (1, 1), "output_padding": (0, 0), "dilation": (1, 1)}


def lend_transposes(module: nn.Module, blocks: int, ops: Ops) -> None:
    """Only channels-last layers take part, so that what follows them sees the layout that it would have seen."""
    for layer in module.modules():
        if (
            type(layer) is nn.ConvTranspose2d
            and all(getattr(layer, name) == value for name, value in _OURS.items())
            and (layer.groups, layer.weight.stride(1)) == (1, 1)
        ):
            layer.forward = partial(_forward, layer, blocks, ops)  # type: ignore[method-assign]


def _forward(layer: nn.ConvTranspose2d, blocks: int, ops: Ops, x: Tensor, output_size: Any = None) -> Tensor:
    if output_size is not None or x.dim() != 4 or x.shape[2] % 2 or x.shape[3] % 2:
        return nn.ConvTranspose2d.forward(layer, x, output_size)
    dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
    y = _Transpose.apply(x.to(dtype), layer.weight, gcd(blocks, len(x)), ops)
    return y if layer.bias is None else y + layer.bias.to(dtype)[:, None, None]


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, blocks: int, ops: Ops) -> Tensor:
        lo_res, filters = _to_map(x, blocks), weight.movedim(1, -1)[None].to(x.dtype).contiguous()
        hi_res = lo_res.new_empty(1, blocks, 2 * x.shape[2], 2 * x.shape[3], len(x) // blocks, weight.shape[1])
        ops.conv_transpose(lo_res, filters, hi_res)
        ctx.save_for_backward(lo_res, filters)
        ctx.ops, ctx.weight_dtype = ops, weight.dtype
        return _from_map(hi_res)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        lo_res, filters = ctx.saved_tensors
        hi_res, by_x = _to_map(upstream, lo_res.shape[1]), torch.empty_like(lo_res)
        by_weight = torch.empty_like(filters, dtype=ctx.weight_dtype)
        ctx.ops.conv(hi_res, filters, by_x)
        ctx.ops.weight_gradient(hi_res, lo_res, by_weight)
        return _from_map(by_x), by_weight[0].movedim(-1, 1), None, None


def _to_map(images: Tensor, blocks: int) -> Tensor:
    return as_map(images.unflatten(0, (1, blocks, -1))).contiguous()


def _from_map(feature_map: Tensor) -> Tensor:
    _, blocks, height, width, batch, channels = feature_map.shape
    shape = (blocks * batch, channels, height, width)
    images = torch.empty(shape, dtype=feature_map.dtype, device=feature_map.device, memory_format=torch.channels_last)
    images.unflatten(0, (1, blocks, batch)).copy_(as_images(feature_map))
    return images
