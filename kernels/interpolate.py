"""A scheduled setting. Its twin is ops.schedule.interpolate."""

import triton
import triton.language as tl
from torch import Tensor

from .launching import launch, wait_for_previous_kernel

_BLOCK = 128


@triton.jit
def interpolate_kernel(
    steps: tl.tensor, values: tl.tensor, step: tl.tensor, out: tl.tensor, POINTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    wait_for_previous_kernel()
    now = tl.load(step)
    passed = tl.zeros([BLOCK], tl.int32)
    for start in range(0, POINTS, BLOCK):
        points = start + tl.arange(0, BLOCK)
        passed += ((tl.load(steps + points, mask=points < POINTS, other=0) <= now) & (points < POINTS)).to(tl.int32)
    after = tl.minimum(tl.maximum(tl.sum(passed), 1), POINTS - 1)
    first, last = tl.load(steps + after - 1), tl.load(steps + after)
    progress = tl.clamp((now - first).to(tl.float32) / (last - first).to(tl.float32), 0.0, 1.0)
    before, then = tl.load(values + after - 1), tl.load(values + after)
    # From the nearer end, as torch.lerp does, so that the value at a point is exact.
    rise = then - before
    tl.store(out, tl.where(progress < 0.5, before + rise * progress, then - rise * (1.0 - progress)))


def interpolate(steps: Tensor, values: Tensor, step: Tensor, out: Tensor) -> None:
    launch(interpolate_kernel, (1,), out)(
        steps=steps, values=values, step=step, out=out, POINTS=len(steps), BLOCK=_BLOCK
    )
