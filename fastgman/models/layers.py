"""The layer tables of the built-in networks, from which both the plain modules and the engine are built."""

from math import ceil
from typing import NamedTuple

LEAST_SIDE = 4  # of the generator's first feature map
DROPOUT_LEVELS = 256  # one random byte decides each unit, so rates are multiples of 1/256
NORM_MOMENTUM, NORM_EPS = 0.1, 1e-5

# The paper's mix of discriminators, as (convolutions left out, divisor of the widths).
DIVERSE_SHAPES = ((0, 1), (1, 1), (0, 2), (0, 4))


class Layer(NamedTuple):
    """A 4×4, stride-2 convolution between a map and one of half its resolution, in either direction."""

    hi_res_channels: int
    lo_res_channels: int
    lo_res_size: tuple[int, int]


class Family(NamedTuple):
    """Discriminators of one shape, which the engine runs as one group."""

    members: range
    layers: tuple[Layer, ...]

    @property
    def rows(self) -> slice:
        """Selects the members from a tensor [N, ...] without a copy."""
        return slice(self.members.start, self.members.stop, self.members.step)


def layers_for(image_shape: tuple[int, ...], width: int, min_width: int) -> tuple[Layer, ...]:
    """From the image to the smallest map, which has `width` channels."""
    channels, *size = image_shape
    sizes = []
    while all(side % 2 == 0 and side >= 2 * LEAST_SIDE for side in size):
        size = [side // 2 for side in size]
        sizes.append((size[0], size[1]))
    least = min(min_width, width)
    hidden = [max(least, ceil(width / 2**halvings)) for halvings in reversed(range(len(sizes)))]
    return tuple(map(Layer, [channels, *hidden], hidden, sizes))


def rounded_rate(rate: float) -> float:
    """The nearest dropout rate that a byte can give, but neither 0 for a positive rate nor 1."""
    if rate == 0:
        return 0.0
    return min(max(round(rate * DROPOUT_LEVELS), 1), DROPOUT_LEVELS - 1) / DROPOUT_LEVELS
