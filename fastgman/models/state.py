"""A run's whole state as named tensors in torch.nn's layout: what backends exchange and checkpoints store."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..method.boosting import Booster
from .networks import Networks
from .spec import RunSpec

State = dict[str, Tensor]

STEP, RAW_LAM = "step", "raw_lam"
GENERATOR, DISCRIMINATORS = "generator.", "discriminators."
# Prefixes of a weight's name.
AVERAGE, ADAM_MEAN, ADAM_SQUARE = "average.", "adam_mean.", "adam_square."


class Batch(NamedTuple):
    """An update's inputs [M, ...]. A caller gives a step's as [critic_steps, M, ...], and what is None is drawn."""

    real: Any = None  # float32, with pixels in [-1, 1]
    latents: Any = None  # float32 [M, latent_dim]
    labels: Any = None  # int64 [M], of both the real sample and the fake; given with `real` or not at all


DRAWN = Batch()


class Backend(Protocol):
    """What trains a state: the reference or the engine."""

    def step(self, given: Batch = DRAWN) -> None:
        """Train one step."""

    def stats(self) -> Tensor:
        """The last step's Stats as one row, which later steps leave alone."""

    def state(self, prefixes: tuple[str, ...] = ("",), wait: bool = True) -> State:
        """A contiguous copy on the CPU of the tensors whose names start with one of `prefixes`.

        Without `wait`, the copy holds nothing until the device has caught up.
        """


def is_head(name: str) -> bool:
    """Whether a weight of the built-in discriminators belongs to a head: the linear layer, or its class embedding."""
    return "head" in name.split(".")


def weights_of(module: nn.Module) -> State:
    """The parameters that train."""
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def tensors_of(module: nn.Module) -> State:
    """All of a module's parameters and buffers, not copied. Batch norm reads its counter only without a momentum."""
    unread = {
        id(getattr(layer, "num_batches_tracked", None))
        for layer in module.modules()
        if getattr(layer, "momentum", None)
    }
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor.detach() for name, tensor in named if id(tensor) not in unread}


def booster_state(booster: Booster | None) -> State:
    return {"booster.alpha": booster.alpha, "booster.log_v": booster.log_v} if booster else {}


def copy_into(targets: State, state: State, prefix: str = "") -> None:
    for name, target in targets.items():
        target.copy_(state[prefix + name].reshape(target.shape))


def copied(state: State, prefixes: tuple[str, ...] = ("",), wait: bool = True) -> State:
    return {
        name: tensor.detach().to("cpu", non_blocking=not wait, memory_format=torch.contiguous_format, copy=True)
        for name, tensor in state.items()
        if name.startswith(prefixes)
    }


def initial_state(spec: RunSpec) -> State:
    networks = Networks(spec)
    weights = {name: weight.detach() for name, weight in weights_of(networks).items()}
    weights[RAW_LAM] = torch.tensor(spec.initial_raw_lam, dtype=torch.float32, device="cpu")
    state = tensors_of(networks) | weights | {STEP: torch.tensor(0, device="cpu")}
    state |= booster_state(spec.new_booster(weights[RAW_LAM]))
    for name, weight in weights.items():
        state[ADAM_MEAN + name], state[ADAM_SQUARE + name] = torch.zeros_like(weight), torch.zeros_like(weight)
        if spec.config.ema and name.startswith(GENERATOR):
            state[AVERAGE + name] = weight.clone()
    # Users' weights may be channels-last, and both checkpoints and collectives need contiguous tensors.
    return {name: tensor.contiguous() for name, tensor in state.items()}
