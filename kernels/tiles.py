"""How a convolution, its transpose or its weight gradient is cut into tiles of an implicit matrix product."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor


def cdiv(size: int, block: int) -> int:
    """As triton.cdiv, which takes microseconds when it is called outside a kernel."""
    return -(-size // block)


class Tile(NamedTuple):
    """One program multiplies [block_m, block_k] by [block_k, block_n] in each step of its loop."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int = 4
    num_stages: int = 3
    all_phases: bool = False  # A transpose has its four phases side by side in the tile's columns.
    programs: int = 0  # A weight gradient splits its sum until it has at most this many programs.
    prescales: bool = False  # A launch before it scales the low-resolution map, and sums it for the bias.
    scales_patches: bool = False  # It scales the patches instead, and one more column of them serves the bias.
    strip: int = 0  # Each program of a transpose to an image walks down this many rows. See transpose_strips.py.

    @property
    def launch_args(self) -> dict[str, int]:
        """The keyword arguments that a launch takes from its tile."""
        blocks = {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n, "BLOCK_K": self.block_k}
        return blocks | {"num_warps": self.num_warps, "num_stages": self.num_stages}


@dataclass(frozen=True)
class ConvShape:
    """The sizes of one group's convolution. A map is a matrix with a row for each (block, y, x, image)."""

    blocks: int
    height: int  # of the low-resolution map, like `width` and `rows`
    width: int
    batch: int
    rows: int
    hi_channels: int
    lo_channels: int


class Product(NamedTuple):
    """All that the choice of a tile depends on, the GPU apart."""

    kind: Literal["conv", "transpose", "wgrad"]
    shape: ConvShape
    groups: int
    float32: bool
    scaled: bool = False  # The weight gradient has a factor for each image.
    bias: bool = False  # It also finds the bias's gradient.
    to_image: bool = False  # The transpose makes an image, so it has no activation and no batch norm.

    @classmethod
    def of(cls, kind: Literal["conv", "transpose", "wgrad"], hi_res: Tensor, lo_res: Tensor) -> "Product":
        """The product that joins two maps."""
        groups, blocks, height, width, batch, channels = lo_res.shape
        shape = ConvShape(blocks, height, width, batch, blocks * height * width * batch, hi_res.shape[-1], channels)
        return cls(kind, shape, groups, lo_res.dtype == torch.float32)

    @property
    def narrow(self) -> bool:
        """Whether the high-resolution map has too few channels for 16-byte loads, as an image has."""
        return self.shape.hi_channels % 8 != 0

    def sizes(self, all_phases: bool = False) -> tuple[int, int, int]:
        """M, N and K of one group's product [M, K] × [K, N], or of one phase's."""
        shape = self.shape
        if self.kind == "conv":
            return shape.rows, shape.lo_channels, 16 * shape.hi_channels
        if self.kind == "wgrad":
            return shape.lo_channels, 16 * shape.hi_channels, shape.rows
        if all_phases:
            corners = shape.blocks * (shape.height + 1) * (shape.width + 1) * shape.batch
            return corners, 4 * shape.hi_channels, 4 * shape.lo_channels
        return shape.rows, shape.hi_channels, 4 * shape.lo_channels

    def schedule(self, tile: Tile) -> tuple[tuple[int, int, int], int]:
        """The grid of the launch, and the steps of each program's loop."""
        if tile.strip:
            shape = self.shape
            corners_in_a_row = shape.blocks * (shape.width + 1) * shape.batch
            strips = cdiv(shape.height + 1, tile.strip)
            return (cdiv(corners_in_a_row, tile.block_m), strips, self.groups), tile.strip + 1
        m, n, k = self.sizes(tile.all_phases)
        tiles_m, tiles_n, steps = cdiv(m, tile.block_m), cdiv(n, tile.block_n), cdiv(k, tile.block_k)
        if self.kind != "wgrad":
            phases = 4 if self.kind == "transpose" and not tile.all_phases else 1
            return (tiles_m, phases * tiles_n, self.groups), steps
        if self.bias and tile.scales_patches:
            tiles_n = cdiv(n + 1, tile.block_n)
        elif self.bias and not tile.prescales:
            tiles_n += 1  # One more column of programs sums for the bias.
        tiles = tiles_m * tiles_n
        steps_each = cdiv(steps, max(tile.programs // (tiles * self.groups), 1))
        return (tiles, cdiv(steps, steps_each), self.groups), steps_each
