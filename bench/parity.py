"""Nothing is timed until it has been seen to compute the reference's update."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from fastgman import Config, Trainer
from fastgman.models.spec import RunSpec
from fastgman.models.state import ADAM_MEAN, GENERATOR, RAW_LAM
from fastgman.ops import Ops
from fastgman.ops.random import key_of

from .stock import Batch, Stock
from .workloads import images_for

# Relative error of a player's whole gradient. bf16, and TF32 in the stock fp32 flavours on a GPU, flip a few ReLUs.
EXACT, ROUNDED = 2e-3, 0.2

Gradients = dict[str, np.ndarray]  # each player's as a sorted vector, which no layout of the weights changes


def _batch(workload: RunSpec, device: torch.device) -> Batch:
    """Images and latents for all, and the places of the mixed images that fastgman draws for its first update."""
    config, count = workload.config, workload.config.images_per_step
    images = images_for(workload, count) / 127.5 - 1
    latents = torch.rand(count, config.latent_dim, generator=torch.Generator().manual_seed(1)) * 2 - 1
    shares = (Ops().uniform(key_of(config.seed, "mix"), torch.tensor(0), (count, 1, 1, 1)) + 1) / 2
    return images.to(device), latents.to(device), shares.to(device)


def _sorted(generator: list[Tensor], discriminators: list[Tensor], raw_lam: Tensor | None) -> Gradients:
    """A λ that is not learned has no gradient."""
    generator = [*generator, torch.zeros(()) if raw_lam is None else raw_lam]
    players = {"generator": generator, "discriminators": discriminators}
    return {name: np.sort(torch.cat([t.flatten().cpu() for t in tensors]).numpy()) for name, tensors in players.items()}


def trainer_gradients(workload: RunSpec, build: Callable[[Config], Trainer]) -> Gradients:
    """Of the first update, read from Adam's first moments."""
    trainer = build(replace(workload.config, critic_steps=1))
    trainer.step(*_batch(workload, trainer.device)[:2])
    state = {name: tensor / (1 - workload.config.betas[0]) for name, tensor in trainer.snapshot().state.items()}
    generator, discriminators = (
        [tensor for name, tensor in state.items() if name.startswith(ADAM_MEAN + player)]
        for player in (GENERATOR, "discriminators.")
    )
    return _sorted(generator, discriminators, state.get(ADAM_MEAN + RAW_LAM))


def stock_gradients(stock: Stock, workload: RunSpec) -> Gradients:
    """Of the first update, with no dropout and no translation, since a rival makes its own draws."""
    with _without_draws(stock):
        stock.update([_batch(workload, stock.data.device)])
    generator, discriminators = ([weight.grad for weight in net.parameters()] for net in (stock.generator, stock.bank))
    return _sorted(generator, discriminators, stock.raw_lam.grad if workload.config.learns_lam else None)


def without_draws(workload: RunSpec) -> RunSpec:
    return replace(workload, config=replace(workload.config, dropout=None, augment=()))


@lru_cache(maxsize=2)
def _references(workload: RunSpec, device: torch.device) -> Gradients:
    def reference(config: Config) -> Trainer:
        return Trainer(images_for(workload), config, device=device, backend="reference", progress=False)

    return trainer_gradients(workload, reference)


def check(got: Gradients, workload: RunSpec, device: torch.device, tolerance: float) -> None:
    for player, wanted in _references(workload, device).items():
        error = np.linalg.norm(got[player] - wanted) / np.linalg.norm(wanted)
        assert error <= tolerance, f"the gradient of the {player} is {error:.2g} away from the reference's"


@contextmanager
def _without_draws(stock: Stock) -> Iterator[None]:
    rates = {layer: layer.p for layer in stock.bank.modules() if isinstance(layer, nn.Dropout)}
    keeps = [keep for name, keep in stock.bank.named_buffers() if name.endswith("keep")]
    saved = [(tensor, tensor.clone()) for tensor in (*keeps, stock.reach)]
    for layer in rates:
        layer.p = 0.0
    for keep in keeps:
        keep.fill_(1)
    stock.reach.zero_()
    yield
    for layer, rate in rates.items():
        layer.p = rate
    for tensor, before in saved:
        tensor.copy_(before)
