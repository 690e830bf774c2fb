"""What the fused step asks of its two networks. The built-in ones and users' own both meet these."""

from typing import Protocol

from torch import Tensor

from ..data.batches import Pass
from ..models.state import Batch, State
from ..ops.generator_layers import ImageGrads


class Generator(Protocol):
    def buffers(self) -> State:
        """What a checkpoint keeps besides the weights that train."""

    def forward(self, batch: Batch, trains: bool) -> Tensor:
        """The fakes [batches, B, ...]. Only a pass that `trains` may be followed by `backward`."""

    def backward(self, image_grads: ImageGrads) -> None:
        """Write the weights' gradients."""


class Discriminators(Protocol):
    def buffers(self) -> State:
        """What a checkpoint keeps besides the weights that train."""

    def forward(self, drawn: Pass) -> tuple[Tensor, Tensor]:
        """Real and fake logits [N, B]."""

    def backward(
        self, d_logits_critic: Tensor | None, d_logits_generator: Tensor | None, penalties_out: Tensor
    ) -> ImageGrads | None:
        """Go back through the last forward pass, for either player or both.

        Given `d_logits_critic` [N, 2, B], write the weights' gradients and the penalties [N]. Given
        `d_logits_generator` [N, B], return the gradients by the fakes.
        """
