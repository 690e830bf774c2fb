"""Convolutions with a group for each sample, as StyleGAN2's modulated ones have, written as matrix products.

ONNX needs a fixed number of groups, and an export takes any batch size.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.nn.functional import fold, unfold

Pair = Sequence[int]


def with_fixed_groups(program: ExportedProgram) -> ExportedProgram:
    products: Any = {torch.ops.aten.conv2d.default: _conv, torch.ops.aten.conv_transpose2d.input: _conv_transpose}
    convs = [node for node in program.graph.nodes if node.target in products]
    # After the input, the weight and the bias, only a number that follows the batch size is a node.
    if any(isinstance(argument, Node) for node in convs for argument in node.args[3:]):
        return program.run_decompositions(products)
    return program


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    groups: int = 1,
) -> Any:
    """[N, G·I, H, W] and [G·O, I, h, w] -> [N, G·O, H', W']."""
    if isinstance(groups, int):
        return NotImplemented
    _, inputs, *kernel = weight.shape
    size = [(x.shape[2 + i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1 for i in (0, 1)]
    patches = unfold(x.reshape(-1, inputs, *x.shape[2:]), kernel, dilation, padding, stride)  # [N·G, I·h·w, H'·W']
    y = weight.reshape(groups, -1, patches.shape[1]) @ patches.unflatten(0, (-1, groups))
    return _biased(y.reshape(x.shape[0], -1, *size), bias)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    output_padding: Pair = (0, 0),
    groups: int = 1,
    dilation: Pair = (1, 1),
) -> Any:
    """[N, G·I, H, W] and [G·I, O, h, w] -> [N, G·O, H', W']."""
    if isinstance(groups, int):
        return NotImplemented
    count, _, height, width = x.shape
    kernel = weight.shape[2:]
    size = [
        (x.shape[2 + i] - 1) * stride[i] - 2 * padding[i] + dilation[i] * (kernel[i] - 1) + output_padding[i] + 1
        for i in (0, 1)
    ]
    filters = weight.flatten(1).unflatten(0, (groups, -1)).transpose(1, 2)  # [G, O·h·w, I]
    patches = filters @ x.reshape(count, groups, -1, height * width)
    y = fold(patches.flatten(0, 1), size, kernel, dilation, padding, stride)
    return _biased(y.reshape(count, -1, *size), bias)


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias[:, None, None]
