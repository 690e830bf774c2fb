"""The ways in which stock PyTorch can take the same step."""

from itertools import product
from typing import NamedTuple

import torch

from fastgman.utils.devices import has_bf16

from .workloads import BY_COUNT, OWN

BANKS = ("loop", "streams", "grouped", "vmap")


class Flavour(NamedTuple):
    bank: str  # one of BANKS
    bf16: bool
    channels_last: bool
    compiled: bool
    tuned: bool = True  # fused Adam, and on a GPU one CUDA graph

    @property
    def name(self) -> str:
        parts = (self.bank, "bf16" if self.bf16 else "fp32", "nhwc" if self.channels_last else "nchw")
        return "-".join(parts) + "-compiled" * self.compiled if self.tuned else "eager"


EAGER = Flavour("loop", bf16=False, channels_last=False, compiled=False, tuned=False)

# The flavours that have led on some workload, in an H200's and an AMD EPYC's results.
_STREAMS, _GROUPED, _LOOP, _VMAP = "streams-bf16-nhwc", "grouped-bf16-nhwc", "loop-bf16-nhwc", "vmap-bf16-nchw"
_RIVALS = {
    "cuda": (_STREAMS, _GROUPED, f"{_STREAMS}-compiled", f"{_GROUPED}-compiled"),
    "cpu": (_LOOP, _GROUPED, _VMAP),
}
# On a CPU, compiling seldom pays, and a slow workload has time only for the flavours that were close to leading on it.
_CPU_RIVALS_ON = {
    "default": (*_RIVALS["cpu"], f"{_GROUPED}-compiled"),
    "cifar": (_GROUPED, _VMAP),
    "large": (_LOOP,),
    "wgan-gp": (_VMAP, f"{_GROUPED}-compiled"),
}


def flavours(device: torch.device) -> dict[str, Flavour]:
    both = (False, True)
    choices = product(BANKS, both if has_bf16(device) else (False,), both, both)
    return {flavour.name: flavour for flavour in (EAGER, *(Flavour(*choice) for choice in choices))}


def rivals(workload: str, device: torch.device) -> list[Flavour]:
    """Those that could be the fastest on this workload."""
    known, names = flavours(device), _RIVALS[device.type]
    if device.type == "cpu":
        names = _CPU_RIVALS_ON.get(workload, names)
    found = [known[name if has_bf16(device) else name.replace("bf16", "fp32")] for name in names]
    if workload == OWN:  # Only a bank of known layers can be stacked.
        return [flavour for flavour in found if flavour.bank in ("loop", "streams")]
    # Compiling for each N would take longer than all the rest.
    return [flavour for flavour in found if not (flavour.compiled and workload in BY_COUNT)]
