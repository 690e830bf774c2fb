"""A map read as a matrix with a row for each image and a column for each of its features."""

import triton
import triton.language as tl


@triton.jit
def places_in_map(
    images: tl.tensor, features: tl.tensor, BATCH: tl.constexpr, FEATURES: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tensor:
    """The offsets in a map of images (block, image) and features (y, x, channel), which broadcast."""
    starts = images // BATCH * (FEATURES * BATCH) + images % BATCH * CHANNELS
    return starts + (features // CHANNELS * (BATCH * CHANNELS) + features % CHANNELS)


@triton.jit
def tile_of_images(
    start: tl.tensor, images: tl.tensor, features: tl.tensor, IMAGES: tl.constexpr, FEATURES: tl.constexpr,
    BATCH: tl.constexpr, CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """float32 [images, features] with 0 outside the map, its offsets, and which of them exist."""
    offsets = places_in_map(images[:, None], features[None, :], BATCH, FEATURES, CHANNELS)
    inside = (images < IMAGES)[:, None] & (features < FEATURES)[None, :]
    return tl.load(start + offsets, inside, 0.0).to(tl.float32), offsets, inside
