"""The engine's feature maps, [G, S, H, W, B, C]: group, block of images, row, column, image, channel.

With the images inside the pixels, each tap of a convolution is a dense [B, C] matrix product that padding never cuts.
A discriminator's blocks are its real, fake and mixed images; the generator's are the discriminators' batches.
"""

from torch import Tensor


def as_map(images: Tensor) -> Tensor:
    """A view [..., B, C, H, W] -> [..., H, W, B, C]."""
    return images.movedim((-2, -1), (-4, -3))


def as_images(feature_map: Tensor) -> Tensor:
    """A view [..., H, W, B, C] -> [..., B, C, H, W]."""
    return feature_map.movedim((-4, -3), (-2, -1))


def per_image(scale: Tensor) -> Tensor:
    """[G, S, B], shaped to multiply a map."""
    return scale[:, :, None, None, :, None]
