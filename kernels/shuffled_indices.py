"""The order of the images, equal to its twin, ops.random.shuffled_indices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops.random import SHUFFLE_ROUNDS
from .random_words import word

_BLOCK = 128


@triton.jit(do_not_specialize=["key", "total"])
def _kernel(
    out: tl.tensor,
    step: tl.tensor,
    key: tl.int64,
    count: tl.tensor,
    total: tl.tensor,
    ROUNDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(step) * count + place
    index, start = position % total, word(key.to(tl.int64), position // total)
    number = tl.zeros([BLOCK], tl.int64)
    for _ in range(ROUNDS):
        partner = (word(start, number) & (2**62 - 1)) % total - index
        partner = tl.where(partner < 0, partner + total, partner)
        coin = word(start, number + 2) + tl.maximum(index, partner) * word(start, number + 1)
        index = tl.where(coin < 0, partner, index)
        number += 3
    tl.store(out + place, index, place < count)


def shuffled_indices(key: int, step: Tensor, count: int, total: int) -> Tensor:
    out = step.new_empty(count)
    with torch.cuda.device_of(out):
        _kernel[(triton.cdiv(count, _BLOCK),)](out, step, key, count, total, SHUFFLE_ROUNDS, _BLOCK)
    return out
