"""The N built-in discriminators as a player of the fused step."""

from torch import Tensor

from ..architecture import Architecture
from ..ops import Ops
from ..ops.layout import per_image
from .flat import FlatWeights
from .stack import Stack


class Bank:
    """One stack for each shape of discriminator, so a narrow one costs only its own arithmetic."""

    def __init__(self, architecture: Architecture, flat: FlatWeights, ops: Ops) -> None:
        self._config = config = architecture.config
        count, batch, shape = config.discriminators, config.batch_size, (architecture.side, architecture.channels)
        self._real, self._fake = slice(0, batch), slice(batch, 2 * batch)
        self._stacks = [(f.rows, Stack(architecture, f, 2 * batch, flat, ops)) for f in architecture.families]
        self._images = flat.feature_map(count if config.split_batch else 1, 2 * batch, *shape)
        self._image_gradients = flat.feature_map(count, batch, *shape)
        self._logits = flat.zeros(count, 2 * batch)

    def forward(self, real: Tensor, fake: Tensor, masks: list[list[Tensor]]) -> Tensor:
        """Images [M, C, H, W] -> logits [N, 2B], real first."""
        for rows, images in ((self._real, real), (self._fake, fake)):
            self._images[:, rows] = images.permute(0, 2, 3, 1).unflatten(0, (len(self._images), -1))
        images = self._images.expand(self._config.discriminators, -1, -1, -1, -1)
        for (members, stack), keep in zip(self._stacks, masks, strict=True):
            self._logits[members] = stack.forward(images[members], keep)
        return self._logits

    def backward(self, s: Tensor, g: Tensor) -> Tensor:
        """Write the weights' gradients from s [N, 2B], and return the fakes' [M, C, H, W] from g [N, B]."""
        for members, stack in self._stacks:
            stack.sweep()
            stack.weight_gradients(s[members])
            stack.image_gradients(self._fake, self._image_gradients[members])
        gradient = self._image_gradients * per_image(g)
        return (gradient.flatten(0, 1) if self._config.split_batch else gradient.sum(0)).permute(0, 3, 1, 2)
