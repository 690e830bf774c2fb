"""The processes that train one run together, and what they exchange inside a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor
from torch import distributed as dist

from ..errors import RunError


@contextmanager
def exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        lost = "the ranks cannot exchange data, most likely because one has stopped. Any checkpoint is whole"
        raise RunError(f"{lost}. The cause: {error}") from error


class Ranks(NamedTuple):
    """This process's place in torch.distributed's default group."""

    rank: int = 0
    size: int = 1

    def average_(self, tensor: Tensor) -> None:
        if self.size > 1:
            with exchanging():
                dist.all_reduce(tensor)
            tensor.div_(self.size)

    def joined(self, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [N, B] -> those of every rank [N, size·B].

        The soft mean and the boosters are not linear, so each rank plays the game on the whole batch.
        """
        if self.size == 1:
            return real, fake
        logits = real.new_zeros(2, len(real), self.size, real.shape[1])
        logits[0, :, self.rank], logits[1, :, self.rank] = real, fake
        with exchanging():
            dist.all_reduce(logits)
        return logits[0].flatten(1), logits[1].flatten(1)

    def share(self, derivatives: Tensor) -> Tensor:
        """[..., size·B] -> this rank's [..., B], scaled so that the mean of the ranks' gradients is the whole one."""
        return derivatives if self.size == 1 else derivatives.chunk(self.size, -1)[self.rank] * self.size


ALONE = Ranks()
