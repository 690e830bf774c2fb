"""A map read as a matrix with a row for each image and a column for each of its features."""

import triton
import triton.language as tl


@triton.jit
def map_offsets(
    images: tl.tensor, features: tl.tensor, BATCH: tl.constexpr, FEATURES: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tensor:
    """The offsets in a map of images (block, image) and features (y, x, channel), which broadcast."""
    image_offsets = images // BATCH * (FEATURES * BATCH) + images % BATCH * CHANNELS
    feature_offsets = features // CHANNELS * (BATCH * CHANNELS) + features % CHANNELS
    return image_offsets + feature_offsets


@triton.jit
def load_images(
    map_ptr: tl.tensor,
    images: tl.tensor,
    features: tl.tensor,
    IMAGES: tl.constexpr,
    FEATURES: tl.constexpr,
    BATCH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A float32 tile [images, features] with 0 outside the map, its offsets and its mask."""
    offsets = map_offsets(images[:, None], features[None, :], BATCH, FEATURES, CHANNELS)
    mask = (images < IMAGES)[:, None] & (features < FEATURES)[None, :]
    return tl.load(map_ptr + offsets, mask=mask, other=0.0).to(tl.float32), offsets, mask
