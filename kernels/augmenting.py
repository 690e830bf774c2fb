"""Augmentation of single pixels, for the kernels at the two ends of the bank. See method.augmentation."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from ..method import augmentation as method
from ..method.augmentation import Augmentation
from ..ops import NoKernelError
from .launching import launch, wait_for_previous_kernel
from .reductions import new_partials, sum_partials

DRAWS, BRIGHTNESS = tl.constexpr(method.DRAWS), tl.constexpr(method.BRIGHTNESS)
_SHIFT_Y, _SHIFT_X = tl.constexpr(method.SHIFT_Y), tl.constexpr(method.SHIFT_X)
_BOX_Y, _BOX_X = tl.constexpr(method.BOX_Y), tl.constexpr(method.BOX_X)
_SATURATION, _CONTRAST = tl.constexpr(method.SATURATION), tl.constexpr(method.CONTRAST)
_SHIFT_DIVISOR = tl.constexpr(method.SHIFT_DIVISOR)
_MEAN_IMAGES, _MEAN_PIXELS = 4, 256  # of one program that sums


@dataclass(frozen=True)
class ImageSpec:
    """The sizes of a batch of images, and which augmentations they get."""

    batch: int
    channels: int
    height: int
    width: int
    translates: bool
    cuts: bool
    colours: bool

    @classmethod
    def of(cls, images: Tensor, augmentation: Augmentation | None) -> "ImageSpec":
        kinds = augmentation.kinds if augmentation else ()
        _, batch, channels, height, width = images.shape
        return cls(batch, channels, height, width, "translation" in kinds, "cutout" in kinds, "colour" in kinds)


def strided(images: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Pass images [N or 1, B, C, H, W] of any layout, for `pixel_ptr`. A lone batch serves every group."""
    if images[0].numel() >= 2**30:
        raise NoKernelError("a batch must have fewer than 2³⁰ elements")
    return images, (images.stride(0) if len(images) > 1 else 0, *images.stride()[1:])


@triton.jit
def pixel_ptr(
    images: tl.tuple, group: tl.tensor, image: tl.tensor, channel: tl.tensor, y: tl.tensor, x: tl.tensor
) -> tl.tensor:
    start, strides = images
    offsets = image * strides[1] + channel * strides[2] + y * strides[3] + x * strides[4]
    return start + group.to(tl.int64) * strides[0] + offsets


@triton.jit
def _integer(draw: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(((tl.load(draw) + 1.0) * (COUNT / 2)).to(tl.int32), 0), COUNT - 1)


@triton.jit
def _shift(draw: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    REACH: tl.constexpr = SIDE // _SHIFT_DIVISOR
    return _integer(draw, 2 * REACH + 1) - REACH


@triton.jit
def _outside_box(draws: tl.tensor, y: tl.tensor, x: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    down = y - (_integer(draws + _BOX_Y, SPEC.height) - SPEC.height // 4)
    across = x - (_integer(draws + _BOX_X, SPEC.width) - SPEC.width // 4)
    return (down < 0) | (down >= SPEC.height // 2) | (across < 0) | (across >= SPEC.width // 2)


@triton.jit
def source_pixel(
    draws: tl.tensor, y: tl.tensor, x: tl.tensor, mask: tl.tensor, SPEC: tl.constexpr, ADJOINT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Which pixel ends up at (y, x), and whether any does. `draws` points at those of each pixel's image."""
    if SPEC.cuts and not ADJOINT:
        mask &= _outside_box(draws, y, x, SPEC)
    if SPEC.translates:
        SIGN: tl.constexpr = 1 - 2 * ADJOINT
        y += SIGN * _shift(draws + _SHIFT_Y, SPEC.height)
        x += SIGN * _shift(draws + _SHIFT_X, SPEC.width)
        mask &= (y >= 0) & (y < SPEC.height) & (x >= 0) & (x < SPEC.width)
    if SPEC.cuts and ADJOINT:
        mask &= _outside_box(draws, y, x, SPEC)
    return y, x, mask


@triton.jit
def stretched(draws: tl.tensor, value: tl.tensor, grey: tl.tensor, mean: tl.tensor) -> tl.tensor:
    """Saturation and contrast, given the mean of the pixel's channels and that of its image."""
    saturated = grey + (value - grey) * (tl.load(draws + _SATURATION) + 1.0)
    return mean + (saturated - mean) * (tl.load(draws + _CONTRAST) / 2.0 + 1.0)


@triton.jit
def image_means_kernel(
    images: tl.tuple,
    draws: tl.tensor,
    partials: tl.tensor,
    SPEC: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    CHANNELS: tl.constexpr = SPEC.channels
    split, group = tl.program_id(0), tl.program_id(2)
    each = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    pixels = split * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (each < SPEC.batch)[:, None] & (pixels < SPEC.height * SPEC.width)
    image, y, x = (each % SPEC.batch)[:, None], pixels // SPEC.width, pixels % SPEC.width
    if draws is not None:
        y, x, mask = source_pixel(draws + (group * SPEC.batch + image) * DRAWS, y, x, mask, SPEC, True)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for channel in tl.static_range(CHANNELS):
        acc += tl.load(pixel_ptr(images, group, image, channel, y, x), mask=mask, other=0.0).to(tl.float32)
    share = tl.sum(acc, 1) / (SPEC.channels * SPEC.height * SPEC.width)
    tl.store(partials + (group * tl.num_programs(0) + split) * SPEC.batch + each, share, mask=each < SPEC.batch)


def image_means(images: Tensor, spec: ImageSpec, draws: Tensor | None = None) -> Tensor | None:
    """float32 [N or 1, B], if colour needs them. With `draws`, of a gradient once it is cut and moved back."""
    if not spec.colours:
        return None
    groups, splits = len(images), triton.cdiv(spec.height * spec.width, _MEAN_PIXELS)
    partials, means = new_partials(images, groups, splits, spec.batch), new_partials(images, groups, spec.batch)
    launch(image_means_kernel, (splits, triton.cdiv(spec.batch, _MEAN_IMAGES), groups), images)(
        images=strided(images), draws=draws, partials=partials, SPEC=spec, BLOCK_M=_MEAN_IMAGES, BLOCK_N=_MEAN_PIXELS
    )
    sum_partials(partials, means)
    return means
