"""A scheduled setting, worked out on the device so that a graph replay follows it."""

import torch
from torch import Tensor

from .access import Output


def interpolate(steps: Tensor, values: Tensor, step: Tensor, out: Output) -> None:
    """Write the value [] at `step` of the line through two or more points. Outside them it is flat."""
    after = (steps <= step).sum().clamp(1, len(steps) - 1)
    ends = torch.stack([after - 1, after])
    (first, last), (start, end) = steps[ends], values[ends]
    progress = (step - first).to(out.dtype) / (last - first)
    torch.lerp(start, end, progress.clamp(0, 1), out=out)
