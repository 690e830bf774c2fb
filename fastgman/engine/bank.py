"""The N built-in discriminators as a player of the fused step."""

from functools import partial

import torch
from torch import Tensor

from ..data.batches import Pass
from ..method.penalties import FAKE, REAL
from ..models.spec import Family, RunSpec
from ..models.state import DISCRIMINATORS, State
from ..ops import Ops
from ..ops.activations import Activation
from ..ops.generator_layers import ImageGrads
from ..ops.layout import as_images
from .flat import FlatWeights
from .stack import Stack, stack_layout


class Bank:
    """One stack for each shape of discriminator, so a narrow one costs only its own arithmetic."""

    def __init__(self, spec: RunSpec, flat: FlatWeights, ops: Ops) -> None:
        config = spec.config
        self._ops = ops
        blocks = max(FAKE + 1, spec.penalty.kind.blocks.stop if spec.penalty else 0)
        size = config.batch_size

        def stack(family: Family) -> Stack:
            slots = {
                name: flat.reserve([f"{DISCRIMINATORS}{index}.{name}" for index in family.members], *layout)
                for name, layout in stack_layout(family.layers).items()
            }
            scales = [1 / (1 - rate) for rate in spec.dropout_rates[family.rows]]
            activation = Activation(config.slope, scale=torch.tensor(scales, dtype=flat.dtype, device=flat.device))
            return Stack(
                family.layers, slots, activation, partial(flat.feature_map, len(family.members), blocks, size), ops
            )

        self._stacks = [(family.rows, stack(family)) for family in spec.families]
        self._images, self._image_gradients = (
            flat.feature_map(config.discriminators, blocks, size, spec.side, spec.channels) for _ in range(2)
        )
        self._logits = flat.zeros(config.discriminators, blocks, size)

    def buffers(self) -> State:
        return {}

    def forward(self, inputs: Pass) -> tuple[Tensor, Tensor]:
        self._penalty = inputs.penalty
        blocks = slice(len(inputs.blocks))
        self._ops.pack_inputs(tuple(inputs.blocks), self._images[:, blocks])
        for (members, stack), masks in zip(self._stacks, inputs.masks, strict=True):
            stack.forward(self._images[members, blocks], masks, self._logits[members, blocks])
        return self._logits[:, REAL], self._logits[:, FAKE]

    def backward(
        self, d_logits_critic: Tensor | None, d_logits_generator: Tensor | None, penalties_out: Tensor
    ) -> ImageGrads | None:
        # The blocks that need ∂logit/∂image are always neighbours.
        wanted = list(self._penalty.kind.blocks) if self._penalty else []
        if d_logits_generator is not None:
            wanted.append(FAKE)
        for members, stack in self._stacks:
            stack.backward(slice(FAKE, FAKE + 1) if d_logits_critic is None else slice(None))
            if wanted:
                blocks = slice(min(wanted), max(wanted) + 1)
                stack.image_gradients(blocks, self._image_gradients[members, blocks])
        if d_logits_critic is not None:
            self._weight_gradients(d_logits_critic, penalties_out)
        if d_logits_generator is None:
            return None
        return ImageGrads(as_images(self._image_gradients[:, FAKE]), d_logits_generator)

    def _weight_gradients(self, d_logits: Tensor, penalties_out: Tensor) -> None:
        if self._penalty is None:
            for members, stack in self._stacks:
                stack.weight_gradients(d_logits[members])
            return
        blocks = slice(self._penalty.kind.blocks.start, self._penalty.kind.blocks.stop)
        gradients = self._image_gradients[:, blocks]
        d_gradients = gradients.new_empty(gradients.shape)
        self._ops.penalty(self._penalty, gradients, d_gradients, penalties_out)
        for members, stack in self._stacks:
            stack.weight_gradients(d_logits[members], d_gradients[members], blocks)
