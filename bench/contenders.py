"""Whatever takes a step in a benchmark. Each is built once for a workload, and only after its parity check."""

from dataclasses import replace
from functools import lru_cache

import torch

from fastgman import Trainer
from fastgman.networks import Players

from .flavours import flavours
from .parity import check_ours, check_stock
from .stock import Stock, rival
from .workloads import WORKLOADS, images_for

OURS, OWN_GENERATOR = "fastgman", "fastgman-own-generator"


@lru_cache(maxsize=1)
def _built_for(workload: str) -> dict[str, Trainer | Stock]:
    """Moving on to another workload frees these."""
    return {}


def contender_for(workload: str, name: str, device: torch.device) -> Trainer | Stock:
    built, architecture = _built_for(workload), WORKLOADS[workload]
    if name in built:
        return built[name]
    if name in (OURS, OWN_GENERATOR):
        generator = Players(architecture).generator if name == OWN_GENERATOR else None
        check_ours(replace(architecture, generator=generator), device)
        return built.setdefault(
            name, Trainer(images_for(architecture), architecture.config, generator=generator, progress=False)
        )
    stock = rival(architecture, images_for(architecture), flavours(device)[name], device)
    check_stock(stock, architecture)
    return built.setdefault(name, stock)
