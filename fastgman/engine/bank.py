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
        self._config = config = spec.config
        self._ops = ops
        blocks, size = max(FAKE + 1, spec.penalised_blocks.stop), config.batch_size

        def stack(family: Family) -> Stack:
            slots = {
                name: flat.reserve([f"{DISCRIMINATORS}{index}.{name}" for index in family.members], *layout)
                for name, layout in stack_layout(family.layers).items()
            }
            scales = [1 / (1 - rate) for rate in spec.dropout_rates[family.rows]]
            gate = Activation(config.slope, scale=torch.tensor(scales, dtype=flat.dtype, device=flat.device))
            return Stack(family.layers, slots, gate, partial(flat.feature_map, len(family.members), blocks, size), ops)

        self._stacks = [(family.rows, stack(family)) for family in spec.families]
        self._images, self._image_gradients = (
            flat.feature_map(config.discriminators, blocks, size, spec.side, spec.channels) for _ in range(2)
        )
        self._logits = flat.zeros(config.discriminators, blocks, size)

    def buffers(self) -> State:
        return {}

    def forward(self, shown: Pass) -> tuple[Tensor, Tensor]:
        """Real and fake logits [N, B]."""
        self._penalised, blocks = shown.penalised, slice(len(shown.blocks))
        self._ops.pack_inputs(tuple(shown.blocks), self._images[:, blocks])
        for (members, stack), masks in zip(self._stacks, shown.masks, strict=True):
            stack.forward(self._images[members, blocks], masks, self._logits[members, blocks])
        return self._logits[:, REAL], self._logits[:, FAKE]

    def backward(self, s: Tensor | None, g: Tensor | None, penalties_out: Tensor) -> ImageGrads | None:
        """Write the weights' gradients and the penalties from s [N, 2, B]. Return the fakes' gradient from g [N, B]."""
        fakes = slice(FAKE, FAKE + 1)
        wanted = [*self._penalised, *([] if g is None else [FAKE])]  # blocks that need ∂logit/∂image: all neighbours
        for members, stack in self._stacks:
            stack.sweep(fakes if s is None else slice(None))
            if wanted:
                blocks = slice(min(wanted), max(wanted) + 1)
                stack.image_gradients(blocks, self._image_gradients[members, blocks])
        if s is not None:
            self._weight_gradients(s, penalties_out)
        return None if g is None else ImageGrads(as_images(self._image_gradients[:, FAKE]), g)

    def _weight_gradients(self, s: Tensor, penalties_out: Tensor) -> None:
        u, blocks = None, slice(self._penalised.start, self._penalised.stop)
        if self._penalised:
            gradients = self._image_gradients[:, blocks]
            u = gradients.new_empty(gradients.shape)
            self._ops.penalty(self._config, gradients, u, penalties_out)
        for members, stack in self._stacks:
            stack.weight_gradients(s[members], None if u is None else u[members], blocks)
