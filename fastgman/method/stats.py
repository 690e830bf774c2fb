"""What a step reports, and how those numbers lie in one row."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

_SCALARS = ("aggregate", "lam", "signal", "fake_mean")  # every other field has a number for each discriminator


class Stats(NamedTuple):
    """A step's game as the generator met it. These are tensors on the training device: reading one waits for it."""

    values: Tensor
    """[N] V_i, which discriminator i maximises."""
    losses: Tensor
    """[N] L_i, the generator's loss against discriminator i."""
    aggregate: Tensor
    """[] F, the aggregate of the losses."""
    lam: Tensor
    """[] λ, or 0 if the aggregate has none."""
    weights: Tensor
    """[N] Each discriminator's share in F; under `f-boost`, its α."""
    signal: Tensor
    """[] The sum of the sizes of ∂F/∂logit over the fakes: about 0.5 in an even game, and 0 in a saturated one."""
    fake_mean: Tensor
    """[] The mean of the generator's samples."""
    penalties: Tensor
    """[N] What each discriminator paid in its last update, weight included."""
    real_logits: Tensor
    """[N] Each discriminator's mean logit on the real samples."""
    fake_logits: Tensor
    """[N] Each discriminator's mean logit on the fakes."""
    accuracy: Tensor
    """[N] The share of real and fake samples that each discriminator puts on the right side: 0.5 is a guess."""

    @classmethod
    def row_length(cls, discriminators: int) -> int:
        """How many numbers the fields hold in all."""
        return sum(cls._lengths(discriminators))

    @classmethod
    def unpacked(cls, rows: Tensor) -> Self:
        """Views of rows [..., row_length], in which the fields lie end to end."""
        discriminators = (rows.shape[-1] - len(_SCALARS)) // (len(cls._fields) - len(_SCALARS))
        fields = zip(cls._fields, rows.split(cls._lengths(discriminators), -1), strict=True)
        return cls(*(field[..., 0] if name in _SCALARS else field for name, field in fields))

    def packed(self) -> Tensor:
        """The fields end to end, in one row."""
        return torch.cat([field.detach().flatten() for field in self])

    @classmethod
    def _lengths(cls, discriminators: int) -> list[int]:
        return [1 if name in _SCALARS else discriminators for name in cls._fields]
