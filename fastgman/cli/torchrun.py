"""Joining the process group that torchrun has set up the environment for."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def joined(device: str | None) -> Iterator[bool]:
    """Yields whether this process is the one that speaks for all."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield True
        return
    import torch
    from torch import distributed as dist

    from ..distributed.group import Group

    on_gpus = torch.cuda.is_available() and device != "cpu"
    dist.init_process_group("nccl" if on_gpus else "gloo")
    if on_gpus:
        torch.cuda.set_device(Group().device(device))
    yield dist.get_rank() == 0
    # Not after an error: it would wait for ranks that have gone.
    gc.collect()  # graphs that hold NCCL calls must go before their group does
    dist.destroy_process_group()
