"""SplitMix64, bit for bit as in ops.random."""

import triton
import triton.language as tl

from ..ops.random import GAMMA, MULTIPLIERS, SHIFTS

_GAMMA, _FIRST, _SECOND = (tl.constexpr(constant % 2**64) for constant in (GAMMA, *MULTIPLIERS))
_SHIFT0, _SHIFT1, _SHIFT2 = map(tl.constexpr, SHIFTS)


@triton.jit
def word(start: tl.tensor, number: tl.tensor) -> tl.tensor:
    """int64 word `number` of the stream that begins at int64 `start`."""
    z = start.to(tl.uint64) + number.to(tl.uint64) * _GAMMA
    z = (z ^ (z >> _SHIFT0)) * _FIRST
    z = (z ^ (z >> _SHIFT1)) * _SECOND
    return (z ^ (z >> _SHIFT2)).to(tl.int64)
