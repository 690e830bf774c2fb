"""Sample grids."""

from math import ceil, sqrt
from pathlib import Path

import numpy as np
from torch import Tensor

from ..data.pictures import from_pixels
from ..utils.files import replacing

GRID_IMAGES = 100
_GAP, _GAP_SHADE = 2, 128


def write_grid(images: Tensor, path: Path, columns: int | None = None) -> None:
    """Save uint8 [n, C, H, W] as a PNG, by default near square."""
    count, channels, height, width = images.shape
    columns = columns or ceil(sqrt(count))
    pitch_y, pitch_x = height + _GAP, width + _GAP
    grid = np.full((ceil(count / columns) * pitch_y - _GAP, columns * pitch_x - _GAP, channels), _GAP_SHADE, np.uint8)
    for index, image in enumerate(images.permute(0, 2, 3, 1).numpy()):
        top, left = index // columns * pitch_y, index % columns * pitch_x
        grid[top : top + height, left : left + width] = image
    with replacing(path) as file:
        from_pixels(grid.transpose(2, 0, 1)).save(file, "PNG")
