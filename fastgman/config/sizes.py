"""The image sizes that the built-in networks take."""

from .rules import Rule, pair

Size = int | tuple[int, int]  # the side of a square, or (height, width)

SIDES = range(16, 512 + 1, 8)
_SIDE = Rule(
    f"a multiple of {SIDES.step} from {SIDES[0]} to {SIDES[-1]}", lambda side: type(side) is int and side in SIDES
)
IMAGE_SIZE = _SIDE | Rule("two such numbers for the height and the width", pair(_SIDE).accepts)


def height_and_width(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def is_built_in_size(height: int, width: int) -> bool:
    return height in SIDES and width in SIDES
