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

# The flavours that have led on some workload, in an AMD EPYC's and an H200's results.
_RIVALS = {
    "cpu": ("loop-bf16-nhwc", "grouped-bf16-nhwc", "vmap-bf16-nchw", "grouped-bf16-nhwc-compiled"),
    "cuda": ("streams-bf16-nhwc", "grouped-bf16-nhwc", "streams-bf16-nhwc-compiled", "grouped-bf16-nhwc-compiled"),
}
_COMPILING_PAYS_ON_A_CPU = ("default", "wgan-gp")


def flavours(device: torch.device) -> dict[str, Flavour]:
    both = (False, True)
    choices = product(BANKS, both if has_bf16(device) else (False,), both, both)
    return {flavour.name: flavour for flavour in (EAGER, *(Flavour(*choice) for choice in choices))}


def rivals(workload: str, device: torch.device) -> list[Flavour]:
    """Those that could be the fastest on this workload."""
    known = flavours(device)
    found = [known[name if has_bf16(device) else name.replace("bf16", "fp32")] for name in _RIVALS[device.type]]
    if workload == OWN:  # Only a bank of known layers can be stacked.
        found = [flavour for flavour in found if flavour.bank in ("loop", "streams")]
    compiles = workload not in BY_COUNT if device.type == "cuda" else workload in _COMPILING_PAYS_ON_A_CPU
    return [flavour for flavour in found if compiles or not flavour.compiled]
