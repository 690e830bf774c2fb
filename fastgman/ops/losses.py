"""The players' losses: from the logits and their gradients to the derivatives by them."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from ..method.formulas import widen
from ..method.game import Game
from ..method.penalties import WeightedPenalty
from ..method.stats import Stats
from ..utils.torch_internals import foreach_copy_
from .access import Access, Output, Updated
from .layout import per_image


class GeneratorSide(NamedTuple):
    """What the loss reads and writes in a pass that trains the generator."""

    raw_lam: Tensor  # []
    samples: Tensor
    d_logits: Output  # [N, B]: ∂F/∂(fake logit)
    d_raw_lam: Output  # []
    stats: Annotated[Stats, Access.WRITE]  # all but the penalties, which are empty here


def loss(game: Game, real: Tensor, fake: Tensor, d_logits: Output | None, generator: GeneratorSide | None) -> None:
    """From logits [N, B], write each discriminator's ∂loss/∂logit [N, 2, B], the generator's side, or both.

    Autograd runs over these few numbers alone, so any objective and any aggregate work here as they stand.
    """
    real = real.detach().requires_grad_()
    fake = fake.detach().requires_grad_()
    values = game.values(real, fake)
    if d_logits is not None:
        critic_loss = game.critic_loss(real, fake, values)
        gradients = torch.autograd.grad(critic_loss, (real, fake), retain_graph=True, materialize_grads=True)
        torch.stack([gradient.detach() for gradient in gradients], dim=1, out=d_logits)
    if generator is None:
        return
    raw_lam = generator.raw_lam.detach().requires_grad_()
    outcome = game.outcome(real, fake, values, raw_lam)
    inputs = fake, raw_lam, outcome.losses
    d_fake, d_raw_lam, d_losses = torch.autograd.grad(outcome.minimised, inputs, materialize_grads=True)
    stats = game.stats(real, fake, values, outcome, d_losses, d_fake, generator.samples, generator.stats.penalties)
    targets = [generator.d_logits, generator.d_raw_lam, *generator.stats]
    foreach_copy_(targets, [source.detach() for source in (d_fake, d_raw_lam, *stats)])


def penalty(penalty: WeightedPenalty, gradients: Tensor, d_gradients: Output, out: Output) -> None:
    """From a map of ∂logit/∂image, write each discriminator's penalty [N], and its derivative by that map."""
    gradients = widen(gradients).detach().requires_grad_()
    penalties = penalty.of(gradients.square().sum((2, 3)).sum(-1))
    d_gradients.copy_(torch.autograd.grad(penalties.sum(), gradients)[0].detach())
    out.copy_(penalties.detach())


def scale_add(x: Updated, scale: Tensor, addend: Tensor) -> None:
    """Multiply each image of a map by its `scale` [G, S, B], and add another map."""
    torch.addcmul(addend, per_image(scale.to(x.dtype)), x, out=x)
