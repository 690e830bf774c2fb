"""Between the engine's layout and the one that torch's grouped layers take. For one group these are views."""

from torch import Tensor


def as_images(x: Tensor) -> Tensor:
    """[G, B, H, W, C] -> [B, G·C, H, W], channels last in memory."""
    return x.permute(1, 2, 3, 0, 4).flatten(3).contiguous().permute(0, 3, 1, 2)


def as_groups(images: Tensor, groups: int) -> Tensor:
    """[B, G·C, H, W] -> [G, B, H, W, C]."""
    return images.unflatten(1, (groups, -1)).permute(1, 0, 3, 4, 2)


def as_filters(weight: Tensor) -> Tensor:
    """[G, out, height, width, in] -> [G·out, in, height, width]."""
    return weight.flatten(0, 1).permute(0, 3, 1, 2)


def per_image(scale: Tensor) -> Tensor:
    """[G] or [G, B], shaped to multiply a feature map."""
    return scale.view(*scale.shape, *(1,) * (5 - scale.dim()))
