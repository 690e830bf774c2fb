"""Which tile a product gets."""

import torch
from torch import Tensor
from triton import cdiv

from .launching import block_size
from .tiles import Product, Tile

PROGRAMS = 256  # about two for each of a large GPU's multiprocessors


def matmul_tile(m: int, n: int, k: int, like: Tensor, copies: int = 1) -> Tile:
    """For `copies` products [m, k] × [k, n]. wgmma takes 64 rows and 16 columns at least."""
    if like.dtype == torch.float32:
        return Tile(64, block_size(n, 16, 32), 16)
    block_n, block_k = block_size(n, 16, 128), block_size(k, 16, 64)
    if cdiv(m, 128) * cdiv(n, block_n) * copies >= PROGRAMS:
        return Tile(128, block_n, block_k, 8 if block_n == 128 else 4)
    if cdiv(m, 64) * cdiv(n, block_n) * copies >= PROGRAMS // 2:
        return Tile(64, block_n, block_k)
    return Tile(64, min(block_n, 64), block_k)


def choose_tile(product: Product, like: Tensor) -> Tile:
    all_phases = product.kind == "transpose" and product.shape.hi_channels <= 16
    m, n, k = product.sizes(all_phases)
    if product.kind != "wgrad":
        phases = 4 if product.kind == "transpose" and not all_phases else 1
        return matmul_tile(m, n, k, like, phases * product.groups)._replace(all_phases=all_phases)
    if product.float32:
        return Tile(block_size(m, 16, 32), block_size(n, 16, 64), 16, programs=PROGRAMS)
    if min(m, n) >= 128 and cdiv(m, 128) * cdiv(n, 128) * product.groups >= PROGRAMS // 4:
        return Tile(128, 128, 64, 8, programs=PROGRAMS)
    return Tile(block_size(m, 16, 64), block_size(n, 16, 128 if product.scaled else 64), 64, programs=PROGRAMS)
