"""Random numbers that are pure functions of a key and the step, so a graph replay draws afresh with no state.

The generator is SplitMix64 (Steele, Lea and Flood, 2014), in wrapping int64 arithmetic.
"""

from hashlib import blake2b
from math import prod

import torch
from torch import Tensor

from ..distributed.ranks import ALONE, Ranks
from ..method.formulas import as_network_input
from .access import Dataset, Output

GAMMA = 0x9E3779B97F4A7C15 - 2**64
MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
SHIFTS = (30, 27, 31)
# Two neighbours stay neighbours through the shuffle by taking the same turn in every round: 1 chance in 2**16.
SHUFFLE_ROUNDS = 16
_CPU_CHUNK = 2**18  # words that stay in the cache through the mix's eleven passes


def key_of(seed: int, purpose: str, rank: int = 0) -> int:
    """A signed 64-bit number."""
    purpose = f"{purpose} on rank {rank}" if rank else purpose
    return int.from_bytes(blake2b(f"{seed} {purpose}".encode(), digest_size=8).digest(), "little", signed=True)


def _mix_(words: Tensor) -> Tensor:
    shifted = torch.empty_like(words)
    for shift, multiplier in zip(SHIFTS, (*MULTIPLIERS, None), strict=True):
        torch.bitwise_right_shift(words, shift, out=shifted)
        words.bitwise_xor_(shifted.bitwise_and_(2 ** (64 - shift) - 1))  # the mask undoes the sign's extension
        if multiplier:
            words.mul_(multiplier)
    return words


def _stream_starts(key: int | Tensor, numbers: Tensor) -> Tensor:
    """Word i of a stream is the mix of its start plus i·GAMMA."""
    return _mix_(numbers * GAMMA + key)


def random_words(key: int | Tensor, step: Tensor, out: Tensor) -> None:
    """Fill int64 [count] with random bits."""
    start = _stream_starts(key, step)
    chunk = _CPU_CHUNK if out.device.type == "cpu" else len(out)
    for first in range(0, len(out), chunk):
        words = out[first : first + chunk]
        _mix_(torch.add(start, torch.arange(first, first + len(words), out=words), alpha=GAMMA, out=words))


def uniform(key: int, update: Tensor, shape: tuple[int, ...]) -> Tensor:
    """float32 on [-1, 1]."""
    words = update.new_empty(-(-prod(shape) // 2))
    random_words(key, update, words)
    return words.view(torch.int32)[: prod(shape)].view(shape).float().mul_(2.0**-31)


def dropout_masks(keys: Tensor, update: Tensor, levels: Tensor, masks: tuple[Output, ...]) -> None:
    """Fill uint8 maps, each from its own key, with 1 where a random byte reaches its group's level in uint8 [G]."""
    for key, mask in zip(keys, masks, strict=True):
        if mask.numel() % 8 == 0:
            random_words(key, update, mask.view(-1).view(torch.int64))
        else:  # a small map of odd sides ends inside a word
            words = update.new_empty(mask.numel() // 8 + 1)
            random_words(key, update, words)
            mask.view(-1).copy_(words.view(torch.uint8)[: mask.numel()])
        mask.ge_(levels.view(-1, 1, 1, 1, 1, 1))


def gather(key: int, update: Tensor, data: Dataset, count: int, ranks: Ranks, mirror: bool = False) -> Tensor:
    """This rank's `count` samples of the update as the networks see them, or their int64 labels."""
    selection = key, update, count, len(data), ranks
    samples = data[shuffled_indices(*selection)]
    if mirror:
        samples = torch.where(is_mirrored(*selection)[:, None, None, None], samples.flip(-1), samples)
    return samples if samples.dtype == torch.int64 else as_network_input(samples)


def _positions(updates: Tensor, count: int, ranks: Ranks) -> Tensor:
    """int64 [..., count]: how many samples all ranks have taken before each of this rank's."""
    first = (updates[..., None] * ranks.size + ranks.rank) * count
    return first + torch.arange(count, device=updates.device)


def is_mirrored(key: int, updates: Tensor, count: int, total: int, ranks: Ranks = ALONE) -> Tensor:
    """bool [..., count]: a coin for each of those samples, from the words of its epoch that the shuffle leaves."""
    positions = _positions(updates, count, ranks)
    return _mix_(_stream_starts(key, positions // total) + (3 * SHUFFLE_ROUNDS + positions % total) * GAMMA) < 0


def shuffled_indices(key: int, updates: Tensor, count: int, total: int, ranks: Ranks = ALONE) -> Tensor:
    """int64 [..., count]: this rank's share, for each update, of an endless sequence of permutations of range(total).

    Each permutation is a swap-or-not shuffle (Hoang, Morris and Rogaway, 2012), which places an index with no table.
    """
    positions = _positions(updates, count, ranks).flatten()
    indices = positions % total
    numbers = torch.arange(3 * SHUFFLE_ROUNDS, device=updates.device)[:, None]
    words = _mix_(_stream_starts(key, positions // total) + numbers * GAMMA)  # one stream for each epoch
    for pivot, factor, offset in words.view(SHUFFLE_ROUNDS, 3, -1):
        partners = ((pivot & (2**62 - 1)) - indices) % total
        swap = torch.addcmul(offset, torch.maximum(indices, partners), factor) < 0  # one coin for both of a pair
        indices = torch.where(swap, partners, indices)
    return indices.view(*updates.shape, count)
