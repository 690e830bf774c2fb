"""The N built-in discriminators as a player of the fused step."""

from functools import partial

import torch
from torch import Tensor

from ..architecture import Architecture, Family
from ..draws import Pass
from ..formulas import widen
from ..game import penalties_of
from ..ops import Ops
from ..ops.gates import Gate
from ..ops.layout import per_image
from ..penalties import FAKE
from ..state import DISCRIMINATORS, State
from .flat import FlatWeights
from .stack import Stack, stack_layout


class Bank:
    """One stack for each shape of discriminator, so a narrow one costs only its own arithmetic."""

    def __init__(self, architecture: Architecture, flat: FlatWeights, ops: Ops) -> None:
        self._config = config = architecture.config
        rows = max(FAKE + 1, config.penalised_blocks.stop) * config.batch_size

        def stack(family: Family) -> Stack:
            slots = {
                name: flat.reserve([f"{DISCRIMINATORS}{index}.{name}" for index in family.members], *layout)
                for name, layout in stack_layout(family.layers).items()
            }
            scales = [1 / (1 - rate) for rate in architecture.dropout_rates[family.rows]]
            gate = Gate(config.slope, scale=torch.tensor(scales, dtype=flat.dtype, device=flat.device))
            return Stack(family.layers, slots, gate, partial(flat.feature_map, len(family.members), rows), ops)

        self._stacks = [(family.rows, stack(family)) for family in architecture.families]
        self._images, self._image_gradients = (
            flat.feature_map(config.discriminators, rows, architecture.side, architecture.channels) for _ in range(2)
        )
        self._logits = flat.zeros(config.discriminators, rows)

    def buffers(self) -> State:
        return {}

    def forward(self, shown: Pass) -> tuple[Tensor, Tensor]:
        """Real and fake logits [N, B]."""
        size, self._penalised = self._config.batch_size, shown.penalised
        for block, images in enumerate(shown.blocks):
            # A batch that is not split broadcasts over the discriminators.
            self._images[:, self._rows(block)] = images.permute(0, 2, 3, 1).unflatten(0, (-1, size))
        rows = self._rows(0, len(shown.blocks))
        for (members, stack), masks in zip(self._stacks, shown.masks, strict=True):
            self._logits[members, rows] = stack.forward(self._images[members, rows], masks)
        return self._logits[:, :size], self._logits[:, size : 2 * size]

    def backward(self, s: Tensor | None, g: Tensor | None, penalties_out: Tensor) -> Tensor | None:
        """Write the weights' gradients and the penalties from s [N, 2B]. Return the fakes' gradient from g [N, B]."""
        # The blocks that need ∂logit/∂image are always neighbours.
        wanted = [*self._penalised, *([] if g is None else [FAKE])]
        for members, stack in self._stacks:
            stack.sweep(self._rows(FAKE) if s is None else slice(None))
            if wanted:
                rows = self._rows(min(wanted), max(wanted) + 1)
                stack.image_gradients(rows, self._image_gradients[members, rows])
        if s is not None:
            self._weight_gradients(s, penalties_out)
        if g is None:
            return None
        gradient = self._image_gradients[:, self._rows(FAKE)] * per_image(g)
        return (gradient.flatten(0, 1) if self._config.splits_batch else gradient.sum(0)).permute(0, 3, 1, 2)

    def _weight_gradients(self, s: Tensor, penalties_out: Tensor) -> None:
        u, rows = None, self._rows(self._penalised.start, self._penalised.stop)
        if self._penalised:
            gradients = widen(self._image_gradients[:, rows]).detach().requires_grad_()
            penalties = penalties_of(self._config, gradients)
            u = torch.autograd.grad(penalties.sum(), gradients)[0].to(self._images.dtype)
            penalties_out.copy_(penalties.detach())
            s = torch.nn.functional.pad(s, (0, self._images.shape[1] - s.shape[1]))  # mixed images have no other loss
        for members, stack in self._stacks:
            stack.weight_gradients(s[members], None if u is None else u[members], rows)

    def _rows(self, first: int, stop: int | None = None) -> slice:
        """The images of one block, or of several."""
        return slice(first * self._config.batch_size, (first + 1 if stop is None else stop) * self._config.batch_size)
