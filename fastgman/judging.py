"""Discriminators under autograd, penalties included: right for any module, at the cost of a double backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from .config import Config
from .formulas import widen
from .game import penalties_of


def judge(
    config: Config, forward: Callable[[int, int, Tensor], Tensor], blocks: list[Tensor], penalised: range
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns real and fake logits [N, B] and the penalties [N].

    `forward(i, block, images)` runs discriminator i. Each block of images [batches, B, ...] gets a pass of its own,
    so that batch norm does not mix them.
    """
    size, logits = config.batch_size, []
    gradients: list[Tensor] = []
    for i in range(config.discriminators):
        for block, images in enumerate(blocks):
            x = images[i % config.batches]
            if block in penalised and not x.requires_grad:
                x = x.detach().requires_grad_()
            logits.append(widen(forward(i, block, _in_standard_layout(x)).reshape(size)))
            if block in penalised:
                gradients += torch.autograd.grad(logits[-1].sum(), x, create_graph=True, materialize_grads=True)
    real, fake, *_ = torch.stack(logits).view(config.discriminators, len(blocks), size).unbind(1)
    if not penalised:
        return real, fake, real.new_zeros(config.discriminators)
    squares = torch.stack(gradients).reshape(config.discriminators, len(penalised), size, -1).square().sum(-1)
    return real, fake, penalties_of(config, squares)


def _in_standard_layout(x: Tensor) -> Tensor:
    """One channel stored last counts as contiguous, yet makes convolutions answer in a layout that breaks view()."""
    return x.contiguous().view(-1).view(x.shape)
