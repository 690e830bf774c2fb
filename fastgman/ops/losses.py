"""The players' losses: from the logits and their gradients to the derivatives by them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..config.settings import Config
from ..method.formulas import widen
from ..method.game import Game, Stats, penalties_of


class GeneratorsSide(NamedTuple):
    raw_lam: Tensor  # []
    samples: Tensor
    g: Tensor  # written: ∂F/∂(fake logit) [N, B]
    lam_gradient: Tensor  # written: []
    stats: Tensor  # written, except for the penalties


def loss(game: Game, real: Tensor, fake: Tensor, s: Tensor | None, side: GeneratorsSide | None) -> None:
    """From logits [N, B], write s = ∂(a discriminator's loss)/∂logit [N, 2, B], the generator's side, or both.

    Autograd runs over these few numbers alone, so any row of the table of objectives works here as it stands.
    """
    real, fake = real.detach().requires_grad_(), fake.detach().requires_grad_()
    values = game.values(real, fake)
    if s is not None:
        loss = game.critic_loss(real, fake, values)
        torch.stack(torch.autograd.grad(loss, (real, fake), retain_graph=side is not None), dim=1, out=s)
    if side is not None:
        raw_lam = side.raw_lam.detach().requires_grad_()
        loss, parts = game.generator_loss(real, fake, values, raw_lam)
        g, lam_gradient = torch.autograd.grad(loss, (fake, raw_lam), materialize_grads=True)
        side.g.copy_(g.detach())
        side.lam_gradient.copy_(lam_gradient.detach())
        side.stats.copy_(game.stats(values, parts, g, side.samples, Stats.unpacked(side.stats).penalties).packed())


def penalty(config: Config, gradients: Tensor, u: Tensor, out: Tensor) -> None:
    """From a map of ∂logit/∂image, write each discriminator's penalty [N] and its derivative u by that map."""
    gradients = widen(gradients).detach().requires_grad_()
    penalties = penalties_of(config, gradients.square().sum((2, 3)).sum(-1))
    u.copy_(torch.autograd.grad(penalties.sum(), gradients)[0].detach())
    out.copy_(penalties.detach())
