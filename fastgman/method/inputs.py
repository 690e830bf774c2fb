"""The images that the discriminators see in one pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from .augmentation import Augmentation
from .penalties import FAKE, MIXED


class Inputs(NamedTuple):
    real: Tensor  # [N or 1, B, ...]: a batch for each discriminator, or one for all
    fake: Tensor  # likewise
    mix: Tensor | None = None  # [N or 1, B] on [-1, 1]: where each mixed image lies, from the real one to the fake
    augmentation: Augmentation | None = None  # with draws for every block, [blocks, N, B, DRAWS]

    @property
    def block_count(self) -> int:
        return 1 + (FAKE if self.mix is None else MIXED)

    def augmentation_of(self, block: int) -> Augmentation | None:
        augmentation = self.augmentation
        return None if augmentation is None else augmentation._replace(draws=augmentation.draws[block])

    def blocks(self) -> list[Tensor]:
        """The real, the fake and any mixed images, each augmented. The fakes' block is differentiable."""
        real = self.real.to(self.fake.dtype)
        blocks = [real, self.fake]
        if self.mix is not None:
            fakes_share = ((self.mix + 1) / 2).to(real.dtype).view(*real.shape[:2], *(1,) * (real.dim() - 2))
            blocks.append(torch.lerp(self.fake.detach(), real, 1 - fakes_share))
        for block, images in enumerate(blocks):
            if augmentation := self.augmentation_of(block):
                blocks[block] = augmentation.apply(images)
        return blocks
