"""Whatever takes a step in a benchmark. Each is built once for a workload, and only after its parity check."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from unittest import mock

import torch

from fastgman import Trainer
from fastgman.engine import graph
from fastgman.ops import Ops

from .flavours import flavours
from .parity import check_ours, check_stock
from .stock import Stock, rival
from .workloads import EVERY_WORKLOAD, images_for

OURS = "fastgman"
# The design, one layer at a time. With the kernels on top it is fastgman itself, as the second rung is on a CPU.
LADDER = ("sweep", "sweep+grouping", "sweep+grouping+graph")


def ladder(device: torch.device) -> tuple[str, ...]:
    return LADDER if device.type == "cuda" else LADDER[:1]


@contextmanager
def _only(layers: list[str]) -> Iterator[None]:
    """Trainers that are built meanwhile have these layers alone."""
    twins, convolutions = Ops(), ("conv", "conv_transpose", "weight_gradient")
    looped = {name: partial(getattr(twins, name), looped="grouping" not in layers) for name in convolutions}
    with (
        mock.patch("fastgman.training.trainer.Ops", return_value=replace(twins, **looped)),
        mock.patch.object(graph, "can_capture", return_value="graph" in layers),
    ):
        yield


@lru_cache(maxsize=1)
def _built_for(workload: str) -> dict[str, Trainer | Stock]:
    """Moving on to another workload frees these."""
    return {}


def contender_for(workload: str, name: str, device: torch.device) -> Trainer | Stock:
    built, spec = _built_for(workload), EVERY_WORKLOAD[workload]

    def ours(backend: str) -> Trainer:
        check_ours(spec, backend, device)
        return Trainer(images_for(spec), spec.config, backend=backend, progress=False)

    if name in built:
        return built[name]
    if name == OURS:
        return built.setdefault(name, ours("auto"))
    if name in LADDER:
        with _only(name.split("+")):
            return built.setdefault(name, ours("torch"))
    stock = rival(spec, images_for(spec), flavours(device)[name], device)
    check_stock(stock, spec)
    return built.setdefault(name, stock)
