"""The ways in which stock PyTorch can take the same step."""

from itertools import product
from typing import NamedTuple

import torch

from fastgman.utils.devices import has_bf16


class Flavour(NamedTuple):
    bank: str  # "loop", "grouped" or "vmap"
    bf16: bool
    channels_last: bool
    compiled: bool
    tuned: bool = True  # fused Adam, and on a GPU one CUDA graph

    @property
    def name(self) -> str:
        parts = (self.bank, "bf16" if self.bf16 else "fp32", "nhwc" if self.channels_last else "nchw")
        return "-".join(parts) + "-compiled" * self.compiled if self.tuned else "eager"


EAGER = Flavour("loop", bf16=False, channels_last=False, compiled=False, tuned=False)


# The fastest flavours on each kind of device, from `--rivals all`. Those for CUDA are a guess until a GPU has run it.
_RIVALS = {
    "cpu": ("vmap-bf16-nchw", "grouped-bf16-nhwc", "grouped-bf16-nhwc-compiled", "loop-bf16-nhwc"),
    "cuda": ("grouped-bf16-nhwc", "grouped-bf16-nhwc-compiled", "loop-bf16-nhwc-compiled"),
}


def flavours(device: torch.device) -> dict[str, Flavour]:
    both = (False, True)
    choices = product(("loop", "grouped", "vmap"), both if has_bf16(device) else (False,), both, both)
    return {flavour.name: flavour for flavour in (EAGER, *(Flavour(*choice) for choice in choices))}


def rivals(device: torch.device) -> list[str]:
    return [name if has_bf16(device) else name.replace("bf16", "fp32") for name in _RIVALS[device.type]]
