"""What the processes of a torch.distributed group settle between steps. With no group, each method is trivial."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import distributed as dist

from ..errors import FastgmanError, RunError
from ..utils.devices import choose_device
from ..utils.torch_internals import abort_process_group
from .ranks import ALONE, Ranks, exchanging, side_channel

T = TypeVar("T")


class Group:
    """Every rank must make the same calls in the same order."""

    def __init__(self, joins: bool = True, option: str = "") -> None:
        """`option` is the caller's name for `joins`."""
        exists = dist.is_available() and dist.is_initialized()
        if joins and not exists and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            mend = f"call torch.distributed.init_process_group() first, or give {option}=False"
            warnings.warn(f"torchrun has started several processes, and each will work alone; {mend}", stacklevel=3)
        self.ranks = Ranks(dist.get_rank(), dist.get_world_size()) if joins and exists else ALONE
        self.leads, self.alone = self.ranks.rank == 0, self.ranks.size == 1
        self._channel = None if self.alone else side_channel(dist.group.WORLD)

    def device(self, given: str | torch.device | None) -> torch.device:
        """By default each rank takes the GPU that torchrun has numbered it for."""
        device = choose_device(given)
        if not self.alone and device == torch.device("cuda", 0) and str(given) in ("None", "cuda"):
            return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        return device

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.ranks.size
        if not self.alone:
            with exchanging():
                dist.all_gather_object(values, value, self._channel)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        values = [value]
        if not self.alone:
            with exchanging():
                dist.broadcast_object_list(values, 0, self._channel)
        return values[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error on one rank is raised on all, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            self.all_gather(str(error) if isinstance(error, FastgmanError) else repr(error))
            raise
        for rank, message in enumerate(self.all_gather(None)):
            if message is not None:
                raise RunError(f"rank {rank} has failed: {message}")

    def wait_for(self, device: torch.device) -> None:
        """Let the GPUs finish their steps. Waiting on one directly would hang inside NCCL if a rank had died."""
        if not self.alone and device.type == "cuda":
            done = torch.cuda.current_stream(device).record_event()
            try:
                while not all(self.all_gather(done.query())):
                    pass
            except RunError:  # NCCL's watchdog does not see captured calls, so they would wait for ever
                abort_process_group()
                raise
