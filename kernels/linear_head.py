"""The logits, and the first δ of the sweep. Its twin is ops.bank_ends.read_out."""

import triton
import triton.language as tl
from torch import Tensor

from ..ops.activations import Activation
from .activations import activate_tile, activation_args
from .by_image import load_images
from .launching import block_size, group_ptr, grouped, launch, wait_for_previous_kernel

_ELEMENTS = 2048


@triton.jit
def linear_head_kernel(
    weight: tl.tuple, bias: tl.tuple, logits: tl.tuple, delta: tl.tuple, slope: tl.tensor, held: tl.tuple,
    keep: tl.tuple, scale: tl.tuple, IMAGES: tl.constexpr, FEATURES: tl.constexpr, BATCH: tl.constexpr,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    group, images = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    products = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, FEATURES, COLUMNS):
        features = first + tl.arange(0, COLUMNS)
        x, offsets, inside = load_images(group_ptr(held, group), images, features, IMAGES, FEATURES, BATCH, CHANNELS)
        w = tl.load(group_ptr(weight, group) + features[None, :], (features < FEATURES)[None, :], 0.0).to(tl.float32)
        products += w * x
        pulled = activate_tile(tl.broadcast_to(w, [ROWS, COLUMNS]), group, offsets, inside, slope, held, keep, scale)
        tl.store(group_ptr(delta, group) + offsets, pulled, inside)
    tl.store(group_ptr(logits, group) + images, tl.sum(products, 1) + tl.load(group_ptr(bias, group)), images < IMAGES)


def linear_head(weight: Tensor, bias: Tensor, gate: Activation, logits: Tensor, delta: Tensor) -> None:
    images, features = logits[0].numel(), weight[0].numel()
    columns = block_size(features, 64, 1024)
    rows = _ELEMENTS // columns
    launch(linear_head_kernel, (triton.cdiv(images, rows), len(delta)), delta)(
        *map(grouped, (weight, bias, logits, delta)),
        *activation_args(gate).values(),
        images,
        features,
        *delta.shape[4:],
        rows,
        columns,
    )
