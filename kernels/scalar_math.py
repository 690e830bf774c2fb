"""Functions that libdevice has but Triton's interpreter cannot run, so that the tested code is the shipped code."""

import triton
import triton.language as tl


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x). The factor x / ((1 + x) - 1) undoes the rounding of the sum."""
    rounded = 1.0 + x
    exact = rounded == 1.0
    return tl.where(exact, x, tl.log(rounded) * (x / tl.where(exact, 1.0, rounded - 1.0)))


@triton.jit
def one_less_exp(x: tl.tensor) -> tl.tensor:
    """1 - exp(x), by its series where the difference would cancel."""
    series = -x * (1.0 + x / 2.0 * (1.0 + x / 3.0 * (1.0 + x / 4.0 * (1.0 + x / 5.0))))
    return tl.where(tl.abs(x) < 0.1, series, 1.0 - tl.exp(x))


@triton.jit
def log_sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0.0, x, 0.0) - log1p(tl.exp(-tl.abs(x)))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Never overflows, and keeps its relative precision in the lower tail."""
    tail = tl.exp(-tl.abs(x))
    return tl.where(x < 0.0, tail, 1.0) / (1.0 + tail)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    rise = one_less_exp(-2.0 * tl.abs(x))
    return tl.where(x < 0.0, -rise, rise) / (2.0 - rise)
