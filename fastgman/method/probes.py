"""Trying users' own objectives and aggregates once, so that a misfit is named before the first step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..errors import SettingError
from ..utils.devices import seeded
from .aggregates import AGGREGATES
from .game import Game
from .objectives import OBJECTIVES


def checked_game(game: Game, count: int, batch_size: int, like: Tensor) -> Game:
    """Raises for a registered formula that does not fit. λ is not learned if the aggregate has no gradient by it.

    A formula may be defined only for what a run gives it, so the aggregate gets the objective's losses and the run's λ.
    """
    own_objective = game.objective.name not in OBJECTIVES.built_in
    own_aggregate = game.aggregate.name not in AGGREGATES.built_in
    if not (own_objective or own_aggregate):
        return game
    if batch_size == count:  # a mean over the wrong axis would have the right shape
        batch_size *= 2
    with seeded(0, like.device), torch.inference_mode(False), torch.enable_grad():
        real, fake = like.new_empty(2, count, batch_size).uniform_(-1, 1)
        if own_objective:
            _check_objective(game, real, fake)
        if not own_aggregate:
            return game
        name, losses = f"the aggregate {game.aggregate.name!r}", game.losses(real, fake, game.values(real, fake))
        lam = like.new_full((), float(game.lam))
        reads_losses, reads_lam = _inputs_used(name, game.aggregate.function, {"losses": losses, "λ": lam}, ())
    if not reads_losses:
        raise SettingError(f"{name} has no gradient by the losses; keep to differentiable torch ops")
    return game._replace(learns_lam=game.learns_lam and reads_lam)


def _check_objective(game: Game, real: Tensor, fake: Tensor) -> None:
    def losses(real: Tensor, fake: Tensor) -> Tensor:
        return game.losses(real, fake, game.values(real, fake))

    for part, function in (("value", game.values), ("loss", losses)):
        name = f"the {part} of the objective {game.objective.name!r}"
        _, reads_fakes = _inputs_used(name, function, {"real logits": real, "fake logits": fake}, (len(real),))
        if not reads_fakes:
            raise SettingError(f"{name} has no gradient by the fake logits; keep to differentiable torch ops")
    sign = game.objective.sign
    if not _everywhere(sign * losses(real, fake) >= 0):
        raise SettingError(f"{name} is registered with sign={sign}, but can have the other sign")


def _inputs_used(
    name: str, function: Callable[..., Tensor], given: dict[str, Tensor], shape: Sequence[int]
) -> list[bool]:
    """For each input, whether a gradient reaches it. The result must have this shape, and be finite."""
    inputs = [tensor.detach().clone().requires_grad_() for tensor in given.values()]
    shapes = " and ".join(str(list(tensor.shape)) for tensor in inputs)
    gradients: Sequence[Tensor | None] = [None] * len(inputs)
    try:
        result = function(*inputs)
        fits = isinstance(result, Tensor) and result.shape == shape and result.is_floating_point()
        if fits and result.requires_grad:
            gradients = torch.autograd.grad(result.sum(), inputs, allow_unused=True)
        has_weights = fits and function(*(tensor.detach() for tensor in inputs)).requires_grad
    except Exception as error:  # the user's code may raise anything
        raise SettingError(f"{name} fails on tensors {shapes}: {type(error).__name__}: {error}") from error
    if not fits:
        got = f"{result.dtype} {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise SettingError(f"{name} must map tensors {shapes} to a floating-point tensor {list(shape)}; got {got}")
    if has_weights:
        raise SettingError(f"{name} has weights of its own, which no optimiser would train; detach them")
    if not all(_everywhere(tensor.isfinite()) for tensor in (result, *gradients) if tensor is not None):
        ranges = " and ".join(f"{what} {_span(tensor)}" for what, tensor in given.items())
        raise SettingError(f"{name}, or its gradient, is not finite for {ranges}")
    return [gradient is not None for gradient in gradients]


def _everywhere(condition: Tensor) -> bool:
    """A meta tensor has no values to fail on."""
    return condition.is_meta or bool(condition.all())


def _span(tensor: Tensor) -> str:
    return (
        f"= {tensor:.3g}" if tensor.dim() == 0 else f"{list(tensor.shape)} in [{tensor.min():.3g}, {tensor.max():.3g}]"
    )
