"""Discriminators under autograd, penalties included: right for any module, at the cost of a double backward pass."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .formulas import widen
from .penalties import FAKE, REAL, WeightedPenalty


def call_module(module: nn.Module, dtype: torch.dtype, *inputs: Tensor) -> Tensor:
    """Call a user's module, under autocast if `dtype` is bf16. The output has at least float32."""
    device, bf16 = inputs[0].device.type, dtype == torch.bfloat16
    # Autocast's cache would serve stale weights after an update.
    with torch.autocast(device, dtype, cache_enabled=False) if bf16 else nullcontext():
        return widen(module(*inputs))


def run_pass(forward: Callable[[Tensor], Tensor], images: Tensor, penalised: bool) -> tuple[Tensor, Tensor | None]:
    """One discriminator's logits [B] on images [B, ...] and, if `penalised`, a differentiable ∂logit/∂image."""
    if penalised and not images.requires_grad:
        images = images.detach().requires_grad_()
    # A copy, in case the module works in place, and with the strides that its view() calls expect.
    own = images.clone(memory_format=torch.contiguous_format)
    # The fused attention kernels have no second derivative.
    with sdpa_kernel(SDPBackend.MATH) if penalised else nullcontext():
        logits = widen(forward(own).reshape(len(images)))
    if not penalised:
        return logits, None
    return logits, torch.autograd.grad(logits.sum(), images, create_graph=True, materialize_grads=True)[0]


def run_discriminators(
    forward: Callable[[int, int, Tensor], Tensor], count: int, blocks: list[Tensor], penalty: WeightedPenalty | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns real and fake logits [N, B] and the penalties [N].

    `forward(i, block, images)` runs discriminator i of `count`. Each block of images [N or 1, B, ...] gets a pass of
    its own, so that batch norm does not mix them.
    """
    batch_size = blocks[REAL].shape[1]
    penalised = penalty.kind.blocks if penalty else range(0)
    logits: list[Tensor] = []
    gradients: list[Tensor] = []
    for i in range(count):
        for block, images in enumerate(blocks):
            block_logits, gradient = run_pass(partial(forward, i, block), images[i % len(images)], block in penalised)
            logits.append(block_logits)
            if gradient is not None:
                gradients.append(gradient)
    table = torch.stack(logits).view(count, len(blocks), batch_size)
    real, fake = table[:, REAL], table[:, FAKE]
    if penalty is None:
        return real, fake, real.new_zeros(count)
    squares = torch.stack(gradients).reshape(count, len(penalised), batch_size, -1).square().sum(-1)
    return real, fake, penalty.of(squares)
