"""Discriminators under autograd, penalties included: right for any module, at the cost of a double backward pass."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..config.settings import Config
from .formulas import widen
from .game import penalties_of


def run_discriminators(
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
            # A copy, in case the module works in place, and with the strides that its view() calls expect.
            own = x.clone(memory_format=torch.contiguous_format)
            # The fused attention kernels have no second derivative.
            with sdpa_kernel(SDPBackend.MATH) if block in penalised else nullcontext():
                logits.append(widen(forward(i, block, own).reshape(size)))
            if block in penalised:
                gradients += torch.autograd.grad(logits[-1].sum(), x, create_graph=True, materialize_grads=True)
    real, fake, *_ = torch.stack(logits).view(config.discriminators, len(blocks), size).unbind(1)
    if not penalised:
        return real, fake, real.new_zeros(config.discriminators)
    squares = torch.stack(gradients).reshape(config.discriminators, len(penalised), size, -1).square().sum(-1)
    return real, fake, penalties_of(config, squares)
