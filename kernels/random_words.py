"""SplitMix64, bit for bit equal to its twin, ops.random.random_words."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops.random import GAMMA, MULTIPLIERS, SHIFTS

_BLOCK = 1024
_GAMMA, _FIRST, _SECOND = (tl.constexpr(constant % 2**64) for constant in (GAMMA, *MULTIPLIERS))
_SHIFT0, _SHIFT1, _SHIFT2 = map(tl.constexpr, SHIFTS)


@triton.jit
def word(start: tl.tensor, number: tl.tensor) -> tl.tensor:
    """int64 word `number` of the stream that begins at int64 `start`."""
    z = start.to(tl.uint64) + number.to(tl.uint64) * _GAMMA
    z = (z ^ (z >> _SHIFT0)) * _FIRST
    z = (z ^ (z >> _SHIFT1)) * _SECOND
    return (z ^ (z >> _SHIFT2)).to(tl.int64)


@triton.jit(do_not_specialize=["key"])
def _kernel(out: tl.tensor, step: tl.tensor, key: tl.int64, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, word(word(key.to(tl.int64), tl.load(step)), index), index < count)


def random_words(key: int, step: Tensor, out: Tensor) -> None:
    with torch.cuda.device_of(out):
        _kernel[(triton.cdiv(len(out), _BLOCK),)](out, step, key, len(out), _BLOCK)
