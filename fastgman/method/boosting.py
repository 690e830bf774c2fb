"""AdaBoost.OL (Beygelzimer, Kale and Luo, 2015) over the N discriminators, which all see one batch."""

from typing import NamedTuple

import torch
from torch import Tensor

_LARGEST_ALPHA, _STEP_SIZE = 2.0, 4.0


class Booster(NamedTuple):
    """Its methods take logits [N, B]."""

    alpha: Tensor  # [N] the weight of each discriminator's vote
    log_v: Tensor  # [N] the log-weight of each expert; expert i is the weighted vote of the first i discriminators
    epsilon: float

    @classmethod
    def initial(cls, count: int, epsilon: float, like: Tensor) -> "Booster":
        return cls(like.new_zeros(count), like.new_zeros(count), epsilon)

    def logits(self, logits: Tensor) -> Tensor:
        """The booster as one discriminator: [1, B]."""
        return (torch.softmax(self.log_v, 0)[:, None] * self._margins(self._votes(logits))).sum(0, keepdim=True)

    def example_weights(self, logits: Tensor, real: bool) -> Tensor:
        """[N, B]: each image's weight in each discriminator's loss, which is larger where those before it are wrong."""
        margins = self._margins(self._votes(logits.detach() if real else -logits.detach()))
        return torch.sigmoid(-torch.cat([torch.zeros_like(margins[:1]), margins[:-1]]))

    def learn(self, real: Tensor, fake: Tensor, number: Tensor) -> None:
        """Take update `number` (from 1) in place."""
        right = self._votes(torch.cat([real, -fake], 1).detach())  # y·h, since h is odd
        margins = self._margins(right)
        direction = (right * torch.sigmoid(-margins)).mean(1)
        self.alpha.add_(_STEP_SIZE * number.to(direction.dtype).rsqrt() * direction)
        self.alpha.clamp_(-_LARGEST_ALPHA, _LARGEST_ALPHA)
        self.log_v.sub_((margins < 0).to(margins.dtype).mean(1))

    def _votes(self, logits: Tensor) -> Tensor:
        """h = 2·D - 1."""
        return (1 - 2 * self.epsilon) * torch.tanh(logits / 2)

    def _margins(self, votes: Tensor) -> Tensor:
        # A triangular sum, because cumsum on CUDA does not promise the same result twice.
        count = len(self.alpha)
        return self.alpha.expand(count, count).tril() @ votes
