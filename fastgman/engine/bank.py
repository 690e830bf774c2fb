"""The N built-in discriminators in the fused step."""

from functools import partial

import torch
from torch import Tensor

from ..data.batches import Pass
from ..method.penalties import FAKE, MIXED, REAL, WeightedPenalty
from ..models.layers import Family
from ..models.spec import RunSpec
from ..models.state import DISCRIMINATORS, State, is_head
from ..ops import Ops
from ..ops.activations import Activation
from ..ops.generator_layers import ImageGrads
from ..ops.layout import as_images
from .flat import FlatWeights, Slot
from .stack import Stack, stack_layout


class Bank:
    """One stack for each shape of discriminator, so a narrow one costs only its own arithmetic."""

    def __init__(self, spec: RunSpec, flat: FlatWeights, ops: Ops) -> None:
        self._ops = ops
        count, batch_size = spec.config.discriminators, spec.config.batch_size
        penalised = spec.penalty.kind.blocks if spec.penalty else range(0)
        blocks = max(FAKE + 1, penalised.stop)
        self._penalised = slice(penalised.start, penalised.stop)

        def reserve(family: Family, heads: bool) -> dict[str, Slot]:
            return {
                name: flat.reserve([f"{DISCRIMINATORS}{index}.{name}" for index in family.members], *layout)
                for name, layout in stack_layout(family.layers, len(spec.classes)).items()
                if is_head(name) == heads
            }

        # All the heads come last, so that one Adam can give them a rate of their own.
        convolutions = [reserve(family, heads=False) for family in spec.families]
        self._stacks: list[tuple[slice, Stack]] = []
        for family, conv_slots in zip(spec.families, convolutions, strict=True):
            slots = conv_slots | reserve(family, heads=True)
            scales = [1 / (1 - rate) for rate in spec.dropout_rates[family.rows]]
            activation = Activation(spec.config.slope, scale=torch.tensor(scales, dtype=flat.dtype, device=flat.device))
            new_map = partial(flat.feature_map, len(family.members), blocks, batch_size)
            self._stacks.append((family.rows, Stack(family.layers, slots, activation, new_map, ops)))

        self._images = flat.feature_map(count, blocks, batch_size, spec.size, spec.channels)
        self._image_gradients = flat.feature_map(count, blocks, batch_size, spec.size, spec.channels)
        self._logits = flat.zeros(count, blocks, batch_size)
        # Under a penalty, how much each image counts in the gradients of the weights and of the biases.
        self._scale, self._bias_scale = flat.zeros(2, count, blocks, batch_size)
        self._scale[:, self._penalised] = 1

    def buffers(self) -> State:
        return {}

    def forward(self, drawn: Pass) -> tuple[Tensor, Tensor]:
        self._penalty, self._fakes_augmentation = drawn.penalty, drawn.inputs.augmentation_of(FAKE)
        blocks = slice(drawn.inputs.block_count)
        self._ops.pack_inputs(drawn.inputs, self._images[:, blocks])
        for (members, stack), masks in zip(self._stacks, drawn.masks, strict=True):
            labels = None if drawn.labels is None else drawn.labels[members]
            stack.forward(self._images[members, blocks], masks, self._logits[members, blocks], labels)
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
            scale = bias_scale = d_logits_critic
            if self._penalty:
                scale, bias_scale = self._add_penalty(self._penalty, d_logits_critic, penalties_out)
            for members, stack in self._stacks:
                stack.weight_gradients(scale[members], bias_scale[members])
        if d_logits_generator is None:
            return None
        return ImageGrads(as_images(self._image_gradients[:, FAKE]), d_logits_generator, self._fakes_augmentation)

    def _add_penalty(self, penalty: WeightedPenalty, d_logits: Tensor, penalties_out: Tensor) -> tuple[Tensor, Tensor]:
        """Fold the penalty into the stacks' stored inputs, and return how much each image then counts."""
        blocks, mixed = self._penalised, MIXED in penalty.kind.blocks
        gradients = self._image_gradients[:, blocks]
        u = self._images[:, blocks] if mixed else gradients.new_empty(gradients.shape)
        self._ops.penalty(penalty, gradients, u, penalties_out)
        for members, stack in self._stacks:
            stack.add_penalty(u[members], None if mixed else d_logits[members, blocks], blocks)

        # A penalised image's input is already scaled by its ∂loss/∂logit, so in a weight's gradient it counts once.
        plain = slice(MIXED) if mixed else slice(blocks.stop, MIXED)
        self._scale[:, plain] = d_logits[:, plain]
        if not mixed:
            return self._scale, d_logits
        self._bias_scale[:, plain] = d_logits
        return self._scale, self._bias_scale
