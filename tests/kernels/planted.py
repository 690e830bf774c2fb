"""Kernels with planted faults, which the checks must catch."""

import torch
import triton
import triton.language as tl

from fastgman.kernels.conv import conv
from fastgman.kernels.launching import launch
from fastgman.kernels.tiles import Tile


@triton.jit
def fill(out, count, STRIDE: tl.constexpr):
    index = tl.arange(0, 16)
    tl.store(out + tl.program_id(0) * STRIDE + index, 1.0, index < count)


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
    _hoard[(1,)](torch.zeros(2**11), 2**11, num_warps=1, maxnreg=24)


def overflows_the_grid():
    fill[(1, 2**16)](torch.zeros(16), 16, 0)


def does_not_wait():
    launch(fill, (1,), torch.zeros(16))(torch.zeros(16), 16, 0)


def _wide_layer(tile, misalignment=0):
    hi_res = torch.zeros(8 * 8 * 64 + misalignment, dtype=torch.bfloat16)[misalignment:].view(1, 1, 8, 8, 1, 64)
    conv(hi_res, hi_res.new_zeros(1, 64, 4, 4, 64), hi_res.new_zeros(1, 1, 4, 4, 1, 64), tile=tile)


def overflows_shared_memory():
    _wide_layer(Tile(64, 64, 256, num_stages=4))


def loads_narrowly():
    _wide_layer(Tile(64, 32, 32), misalignment=1)


def has_too_few_rows():
    _wide_layer(Tile(32, 64, 64))
