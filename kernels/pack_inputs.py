"""Images of any layout, mixed and augmented, into the discriminators' input. Its twin is ops.bank_ends.pack_inputs."""

import triton
import triton.language as tl
from torch import Tensor

from ..method import penalties
from ..method.inputs import Inputs
from .augmenting import BRIGHTNESS, DRAWS, ImageSpec, image_means, pixel_ptr, source_pixel, stretched, strided
from .launching import dense, group_ptr, grouped, launch, wait_for_previous_kernel

_BLOCK = 1024
_REAL, _FAKE = tl.constexpr(penalties.REAL), tl.constexpr(penalties.FAKE)


@triton.jit
def _load_block(real: tl.tensor, fake: tl.tensor, mix: tl.tensor, mask: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """Values of the real, the fake or the mixed block, from pointers to the first two and to the mixing draws."""
    if WHICH == _REAL:
        values = tl.load(real, mask=mask, other=0.0)
    elif WHICH == _FAKE:
        values = tl.load(fake, mask=mask, other=0.0)
    else:
        start = tl.load(real, mask=mask, other=0.0)
        values = start + (tl.load(fake, mask=mask, other=0.0) - start) * ((tl.load(mix) + 1.0) / 2.0)
    return values


@triton.jit
def pack_inputs_kernel(
    real: tl.tuple,
    fake: tl.tuple,
    mix: tl.tensor,
    draws: tl.tensor,
    real_means: tl.tensor,
    fake_means: tl.tensor,
    out: tl.tuple,
    SPEC: tl.constexpr,
    BLOCKS: tl.constexpr,
    SPLIT_BATCH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    COUNT: tl.constexpr = SPEC.height * SPEC.width * SPEC.batch * SPEC.channels
    CHANNELS: tl.constexpr = SPEC.channels
    group = tl.program_id(1)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    channel = offsets % SPEC.channels
    image = offsets // SPEC.channels % SPEC.batch
    pixel = offsets // (SPEC.channels * SPEC.batch)
    source_image = group * SPLIT_BATCH * SPEC.batch + image
    mix_ptr = None if mix is None else mix + source_image

    for block in tl.static_range(BLOCKS):
        y, x, mask = pixel // SPEC.width, pixel % SPEC.width, offsets < COUNT
        if draws is not None:
            draws_ptr = draws + ((block * tl.num_programs(1) + group) * SPEC.batch + image) * DRAWS
            y, x, mask = source_pixel(draws_ptr, y, x, mask, SPEC, False)
        real_ptr = pixel_ptr(real, group, image, channel, y, x)
        value = _load_block(real_ptr, pixel_ptr(fake, group, image, channel, y, x), mix_ptr, mask, block)
        if SPEC.colours:
            grey = tl.zeros([BLOCK], tl.float32)
            for other in tl.static_range(CHANNELS):
                real_ptr = pixel_ptr(real, group, image, other, y, x)
                grey += _load_block(real_ptr, pixel_ptr(fake, group, image, other, y, x), mix_ptr, mask, block)
            mean = _load_block(real_means + source_image, fake_means + source_image, mix_ptr, mask, block)
            value = stretched(draws_ptr, value, grey / SPEC.channels, mean) + tl.load(draws_ptr + BRIGHTNESS) / 2.0
            value = tl.where(mask, value, 0.0)
        tl.store(group_ptr(out, group) + block * COUNT + offsets, value, mask=offsets < COUNT)


def pack_inputs(inputs: Inputs, out: Tensor) -> None:
    spec = ImageSpec.of(inputs.fake, inputs.augmentation)
    launch(pack_inputs_kernel, (triton.cdiv(out[0, 0].numel(), _BLOCK), len(out)), out)(
        real=strided(inputs.real),
        fake=strided(inputs.fake),
        mix=None if inputs.mix is None else dense(inputs.mix),
        draws=None if inputs.augmentation is None else dense(inputs.augmentation.draws),
        real_means=image_means(inputs.real, spec),
        fake_means=image_means(inputs.fake, spec),
        out=grouped(out),
        SPEC=spec,
        BLOCKS=inputs.block_count,
        SPLIT_BATCH=len(inputs.fake) > 1,
        BLOCK=_BLOCK,
    )
