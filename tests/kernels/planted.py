"""Kernels with planted faults, which the checks must catch."""

from unittest import mock

import torch
import triton
import triton.language as tl

from fastgman.kernels.conv import conv
from fastgman.kernels.tiles import Tile


@triton.jit
def fill(out, count, STRIDE: tl.constexpr):
    index = tl.arange(0, 16)
    tl.store(out + tl.program_id(0) * STRIDE + index, 1.0, index < count)


@triton.jit
def _product(x, out, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    rows, depth = tl.arange(0, SIDE), tl.arange(0, DEPTH)
    left = tl.load(x + rows[:, None] * DEPTH + depth[None, :])
    right = tl.load(x + depth[:, None] * SIDE + rows[None, :])
    tl.store(out + rows[:, None] * SIDE + rows[None, :], tl.dot(left, right))


@triton.jit
def _hoard(x, COUNT: tl.constexpr):
    row = tl.load(x + tl.arange(0, COUNT))
    tl.store(x + tl.arange(0, COUNT), row / tl.sum(row))


@triton.jit
def _retype(x, count):
    total = 0
    while count > 0:
        total += tl.load(x)  # fine in the interpreter; the compiler refuses a loop variable that changes its type
        count -= 1
    tl.store(x, total)


def does_not_compile():
    _retype[(1,)](torch.zeros(1), 3)


def spills():
    _hoard[(1,)](torch.zeros(2**14), 2**14, num_warps=1)


def overflows_shared_memory():
    _product[(1,)](torch.zeros(64, 512, dtype=torch.float16), torch.zeros(64, 64), 64, 512, num_warps=8)


def _wide_layer(misalignment):
    hi_res = torch.zeros(8 * 8 * 64 + misalignment, dtype=torch.bfloat16)[misalignment:].view(1, 1, 8, 8, 1, 64)
    conv(hi_res, hi_res.new_zeros(1, 64, 4, 4, 64), hi_res.new_zeros(1, 1, 4, 4, 1, 64))


def loads_narrowly():
    _wide_layer(1)


def has_too_few_rows():
    with mock.patch("fastgman.kernels.conv.choose_tile", return_value=Tile(32, 64, 64)):
        _wide_layer(0)
