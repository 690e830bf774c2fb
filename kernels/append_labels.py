"""The conditional generator's input. Its twin is models.conditioning.append_labels."""

import triton
import triton.language as tl
from torch import Tensor

from ..models.conditioning import label_scale
from .launching import block_size, launch, wait_for_previous_kernel


@triton.jit
def append_labels_kernel(
    latents: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,
    scale: tl.float32,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    latent = tl.load(latents + row * LENGTH + columns, mask=columns < LENGTH, other=0.0)
    value = tl.where(columns == LENGTH + tl.load(labels + row), scale, latent)
    tl.store(out + row * WIDTH + columns, value, mask=columns < WIDTH)


def append_labels(latents: Tensor, labels: Tensor, classes: int) -> Tensor:
    count, length = latents.shape
    out = latents.new_empty(count, length + classes)
    block = block_size(length + classes, 128, 1024)
    launch(append_labels_kernel, (count, triton.cdiv(length + classes, block)), out)(
        latents=latents.contiguous(),
        labels=labels.contiguous(),
        out=out,
        scale=label_scale(length),
        LENGTH=length,
        WIDTH=length + classes,
        BLOCK=block,
    )
    return out
