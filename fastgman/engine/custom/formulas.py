"""A registered objective or aggregate as a module, so that it gets the same trace as users' networks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...method.aggregates import AGGREGATES
from ...method.game import Game
from ...method.objectives import OBJECTIVES
from .probes import Probe


class _Formula(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def formula_probes(game: Game, count: int, batch_size: int, device: torch.device) -> list[Probe]:
    """A probe has one input, so the real and fake logits are stacked. An aggregate gets the losses of those."""

    def objective(logits: Tensor) -> Tensor:
        real, fake = logits
        values = game.values(real, fake)
        return values + game.losses(real, fake, values)

    def aggregate(logits: Tensor) -> Tensor:
        real, fake = logits
        losses = game.losses(real, fake, game.values(real, fake))
        return game.aggregate.function(losses, losses.new_zeros(()) + game.lam)

    shape, probes = (2, count, batch_size), []
    if (name := game.objective.name) not in OBJECTIVES.built_in:
        probes.append(Probe(f"the objective {name!r}", _Formula(objective), shape, device))
    if (name := game.aggregate.name) not in AGGREGATES.built_in:
        probes.append(Probe(f"the aggregate {name!r}", _Formula(aggregate), shape, device))
    return probes
