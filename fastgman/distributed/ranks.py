"""The processes that train one run together, and what they exchange inside a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor
from torch import distributed as dist

from ..errors import RunError

# Ranks wait on the side channel for an evaluation, or for the others' share of a sweep. A dead one is noticed at once.
_PATIENCE = timedelta(days=7)


@lru_cache(maxsize=1)
def side_channel(world: dist.ProcessGroup) -> Any:
    """Always Gloo, which needs no device and, unlike NCCL, raises when a peer has gone."""
    try:
        return dist.new_group(backend="gloo", timeout=_PATIENCE)
    except RuntimeError as error:
        raise RunError(
            f"the ranks cannot connect through Gloo; GLOO_SOCKET_IFNAME chooses its network ({error})"
        ) from error


@contextmanager
def exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        lost = "the ranks cannot exchange data, most likely because one has stopped. Any checkpoint is whole"
        raise RunError(f"{lost}. The cause: {error}") from error


def _sum_(tensor: Tensor) -> None:
    """On a machine with an accelerator, the default group may have no backend for the CPU."""
    group = side_channel(dist.group.WORLD) if tensor.is_cpu else None
    with exchanging():
        dist.all_reduce(tensor, group=group)


class Ranks(NamedTuple):
    """This process's place in torch.distributed's default group."""

    rank: int = 0
    size: int = 1

    def average_(self, tensor: Tensor) -> None:
        if self.size > 1:
            _sum_(tensor)
            tensor.div_(self.size)

    def joined(self, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [N, B] -> those of every rank [N, size·B].

        The soft mean and the boosters are not linear, so each rank plays the game on the whole batch.
        """
        if self.size == 1:
            return real, fake
        logits = real.new_zeros(2, len(real), self.size, real.shape[1])
        logits[0, :, self.rank], logits[1, :, self.rank] = real, fake
        _sum_(logits)
        return logits[0].flatten(1), logits[1].flatten(1)

    def share(self, derivatives: Tensor) -> Tensor:
        """[..., size·B] -> this rank's [..., B], scaled so that the mean of the ranks' gradients is the whole one."""
        return derivatives if self.size == 1 else derivatives.chunk(self.size, -1)[self.rank] * self.size


ALONE = Ranks()
