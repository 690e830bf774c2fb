"""A step's random inputs. Each is a function of (seed, step, purpose), the same on every backend and device."""

from hashlib import blake2b
from math import prod

import torch
from torch import Tensor

from .architecture import DROPOUT_LEVELS, Architecture
from .ops import Ops


class Draws:
    """Every method takes the number of steps done, as an int64 tensor on the data's device."""

    def __init__(self, architecture: Architecture, data: Tensor, ops: Ops) -> None:
        """`data` is uint8 [n, C, H, W]."""
        self._architecture, self._ops = architecture, ops
        self._count = architecture.config.images_per_step
        self._data = data
        self._words: dict[str, Tensor] = {}  # by purpose; the next draw for that purpose overwrites them
        self._drop_below = torch.tensor(
            [round(rate * DROPOUT_LEVELS) for rate in architecture.dropout_rates], dtype=torch.uint8, device=data.device
        )

    def real(self, step: Tensor) -> Tensor:
        """float32 [M, C, H, W] in [-1, 1]. Each epoch uses every image once, in a new order."""
        indices = self._ops.shuffled_indices(self._key("order"), step, self._count, len(self._data))
        return self._data.index_select(0, indices).float().sub_(127.5).div_(127.5)

    def latents(self, step: Tensor) -> Tensor:
        """float32 [M, latent_dim], uniform on [-1, 1]."""
        shape = (self._count, self._architecture.config.latent_dim)
        return self._bits("latents", step, shape, torch.int32).float().mul_(2.0**-31)

    def masks(self, step: Tensor) -> list[list[Tensor]]:
        """For each family and layer, uint8 [G, 2B, H, W, C]: 1 where dropout keeps a unit. Real images come first.

        The lists of layers are empty when there is no dropout.
        """
        architecture = self._architecture
        masks: list[list[Tensor]] = []
        for family in architecture.families:
            masks.append([])
            drop_below = self._drop_below[family.rows].view(-1, 1, 1, 1, 1)
            for k, (_, channels, side) in enumerate(family.layers if any(architecture.dropout_rates) else ()):
                shape = (len(family.members), 2 * architecture.config.batch_size, side, side, channels)
                masks[-1].append(
                    self._bits(f"dropout {family.members[0]} {k}", step, shape, torch.uint8).ge_(drop_below)
                )
        return masks

    def _bits(self, purpose: str, step: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if purpose not in self._words:
            self._words[purpose] = step.new_empty(-(-prod(shape) * dtype.itemsize // 8))
        words = self._words[purpose]
        self._ops.random_words(self._key(purpose), step, words)
        return words.view(dtype)[: prod(shape)].view(shape)

    def _key(self, purpose: str) -> int:
        digest = blake2b(f"{self._architecture.config.seed} {purpose}".encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)
