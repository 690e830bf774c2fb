"""Trying users' own objectives and aggregates once, so that a misfit is named before the first step."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import SettingError
from ..utils.devices import seeded
from .aggregates import Aggregate
from .game import Game


def check_objective(game: Game, count: int, batch_size: int, like: Tensor) -> None:
    def losses(real: Tensor, fake: Tensor) -> Tensor:
        return game.losses(real, fake, game.values(real, fake))

    shapes: list[tuple[int, ...]] = [(count, batch_size)] * 2
    for part, function in (("value", game.values), ("loss", losses)):
        name = f"the {part} of the objective {game.objective.name!r}"
        _, reads_fakes = _inputs_used(name, function, shapes, (count,), like)
        if not reads_fakes:
            raise SettingError(f"{name} has no gradient by the fake logits; keep to differentiable torch ops")


def check_aggregate(aggregate: Aggregate, count: int, like: Tensor) -> bool:
    """Returns whether the aggregate has a gradient by λ, without which λ cannot be learned."""
    name = f"the aggregate {aggregate.name!r}"
    reads_losses, reads_lam = _inputs_used(name, aggregate.function, [(count,), ()], (), like)
    if not reads_losses:
        raise SettingError(f"{name} has no gradient by the losses; keep to differentiable torch ops")
    return reads_lam


def _inputs_used(
    name: str, function: Callable[..., Tensor], shapes: list[tuple[int, ...]], wanted: tuple[int, ...], like: Tensor
) -> list[bool]:
    """For each input, whether a gradient reaches it."""
    given = " and ".join(str(list(shape)) for shape in shapes)
    with seeded(0, like.device), torch.inference_mode(False), torch.enable_grad():
        inputs = [like.new_empty(shape).uniform_(0.5, 1.5).requires_grad_() for shape in shapes]
        try:
            result = function(*inputs)
            fits = isinstance(result, Tensor) and result.shape == wanted and result.is_floating_point()
            if fits and result.requires_grad:
                return [each is not None for each in torch.autograd.grad(result.sum(), inputs, allow_unused=True)]
        except Exception as error:  # the user's code may raise anything
            raise SettingError(f"{name} fails on tensors {given}: {type(error).__name__}: {error}") from error
    if not fits:
        got = f"{result.dtype} {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise SettingError(f"{name} must map tensors {given} to a floating-point tensor {list(wanted)}; got {got}")
    return [False] * len(shapes)
