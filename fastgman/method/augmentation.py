"""Differentiable augmentation (Zhao et al., 2020): an affine map of each image, drawn for each discriminator."""

from typing import NamedTuple

import torch
from torch import Tensor

# The indices of an image's random numbers, which are uniform on [-1, 1].
DRAWS = 7
SHIFT_Y, SHIFT_X, BOX_Y, BOX_X, BRIGHTNESS, SATURATION, CONTRAST = range(DRAWS)
SHIFT_DIVISOR = 8  # an image moves by up to an eighth of its side


class Augmentation(NamedTuple):
    """Colour, then translation, then cutout. Images are [N or 1, B, C, H, W], and come out as [N, B, C, H, W]."""

    kinds: tuple[str, ...]
    draws: Tensor  # float32 [N, B, DRAWS]

    def apply(self, images: Tensor) -> Tensor:
        images = images.contiguous()  # a CPU broadcasts slowly over interleaved channels
        if "colour" in self.kinds:
            images = self._jitter_colour(images, self._draw(BRIGHTNESS) / 2)
        return self._cutout(self._translate(images, 1))

    def adjoint(self, gradients: Tensor) -> Tensor:
        """From a gradient by the augmented images to the gradient by the images."""
        gradients = self._translate(self._cutout(gradients.contiguous()), -1)
        return self._jitter_colour(gradients, 0) if "colour" in self.kinds else gradients

    def _jitter_colour(self, images: Tensor, brightness: Tensor | int) -> Tensor:
        """Saturation and contrast, multiplied out. Brightness apart, the map is symmetric and so its own adjoint."""
        saturation = self._draw(SATURATION).to(images.dtype) + 1
        contrast = self._draw(CONTRAST).to(images.dtype) / 2 + 1
        grey = images.mean(-3, keepdim=True)
        offset = (1 - contrast) * grey.mean((-2, -1), keepdim=True) + brightness
        return (contrast * saturation * images).add_(contrast * (1 - saturation) * grey + offset)

    def _translate(self, images: Tensor, sign: int) -> Tensor:
        if "translation" not in self.kinds:
            return images
        height, width = images.shape[-2:]
        rows, has_row = self._sources(SHIFT_Y, height, sign)
        columns, has_column = self._sources(SHIFT_X, width, sign)
        shape = (*self.draws.shape[:2], images.shape[2], height * width)
        # The sources wrap round, so none is read twice, and a backward pass on a GPU is the same each time.
        sources = (rows.mT * width + columns).flatten(-2).expand(shape)
        shifted = images.flatten(-2).expand(shape).gather(-1, sources).unflatten(-1, (height, width))
        return shifted.mul_(has_row.mT.to(images.dtype) * has_column.to(images.dtype))

    def _sources(self, draw: int, side: int, sign: int) -> tuple[Tensor, Tensor]:
        """Along one axis [N, B, 1, 1, side]: which pixel each one shows, and whether that is in the image."""
        reach = side // SHIFT_DIVISOR
        sources = torch.arange(side, device=self.draws.device) + sign * (self._integer(draw, 2 * reach + 1) - reach)
        wrapped = sources % side
        return wrapped, wrapped == sources

    def _cutout(self, images: Tensor) -> Tensor:
        if "cutout" not in self.kinds:
            return images
        height, width = images.shape[-2:]
        in_box = self._in_box(BOX_Y, height).mT.to(images.dtype) * self._in_box(BOX_X, width).to(images.dtype)
        return images * (1 - in_box)

    def _in_box(self, draw: int, side: int) -> Tensor:
        from_edge = torch.arange(side, device=self.draws.device) - (self._integer(draw, side) - side // 4)
        return (from_edge >= 0) & (from_edge < side // 2)

    def _integer(self, draw: int, count: int) -> Tensor:
        """Uniform on range(count). It is worked out in float32 in every precision, so that all draw the same."""
        return ((self._draw(draw).float() + 1) * (count / 2)).long().clamp_(0, count - 1)

    def _draw(self, draw: int) -> Tensor:
        return self.draws[..., draw, None, None, None]
