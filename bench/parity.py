"""Nothing is timed until it has been seen to compute the reference's update."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor, nn

from fastgman import Trainer
from fastgman.models.spec import RunSpec
from fastgman.models.state import ADAM_MEAN, GENERATOR, RAW_LAM
from fastgman.ops import Ops
from fastgman.ops.random import key_of

from .stock import Batch, Stock
from .workloads import images_for

# Relative error of a player's whole gradient. bf16, and TF32 in the stock fp32 flavours on a GPU, flip a few ReLUs.
EXACT, ROUNDED = 2e-3, 0.2


def _batch(workload: RunSpec, device: torch.device) -> Batch:
    """Images and latents for all, and the places of the mixed images that fastgman draws for its first update."""
    count, source = workload.config.images_per_step, torch.Generator().manual_seed(1)
    images, latents = (
        images_for(workload, count),
        torch.rand(count, workload.config.latent_dim, generator=source) * 2 - 1,
    )
    shares = (Ops().uniform(key_of(workload.config.seed, "mix"), torch.tensor(0), (count, 1, 1, 1)) + 1) / 2
    return (images / 127.5 - 1).to(device), latents.to(device), shares.to(device)


def _networks(generator: list[Tensor], discriminators: list[Tensor], raw_lam: Tensor) -> dict[str, Tensor]:
    """Gradients as sorted vectors, which do not depend on how a contender lays its weights out."""
    networks = {"generator": [*generator, raw_lam], "discriminators": discriminators}
    return {name: torch.cat([t.flatten().cpu() for t in tensors]).sort().values for name, tensors in networks.items()}


def _our_gradients(workload: RunSpec, backend: str, device: torch.device) -> dict[str, Tensor]:
    config = replace(workload.config, critic_steps=1)
    trainer = Trainer(images_for(workload), config, device=device, backend=backend, progress=False)
    trainer.step(*_batch(workload, device)[:2])
    state = {name: tensor / (1 - workload.config.betas[0]) for name, tensor in trainer._backend.state().items()}
    generator, discriminators = (
        [tensor for name, tensor in state.items() if name.startswith(ADAM_MEAN + player)]
        for player in (GENERATOR, "discriminators.")
    )
    return _networks(generator, discriminators, state[ADAM_MEAN + RAW_LAM])


@lru_cache(maxsize=2)
def _references(workload: RunSpec, device: torch.device) -> dict[str, Tensor]:
    return _our_gradients(workload, "reference", device)


def _compare(got: dict[str, Tensor], workload: RunSpec, device: torch.device, tolerance: float) -> None:
    for player, wanted in _references(workload, device).items():
        error = (got[player] - wanted).norm() / wanted.norm()
        assert error <= tolerance, f"the gradient of the {player} is {error:.2g} away from the reference's"


def check_ours(workload: RunSpec, backend: str, device: torch.device) -> None:
    _compare(_our_gradients(workload, backend, device), workload, device, ROUNDED)


def check_stock(stock: Stock, workload: RunSpec) -> None:
    """Its first update, with nothing dropped, since it draws its own masks."""
    device = stock.data.device
    with _keeping_every_unit(stock.bank):
        stock.update([_batch(workload, device)])
    gradients = [[weight.grad for weight in player.parameters()] for player in (stock.generator, stock.bank)]
    plain = replace(workload, config=replace(workload.config, dropout=None))
    tolerance = ROUNDED if stock.flavour.bf16 or device.type == "cuda" else EXACT
    _compare(_networks(*gradients, stock.raw_lam.grad), plain, device, tolerance)


@contextmanager
def _keeping_every_unit(bank: nn.Module) -> Iterator[None]:
    rates = {layer: layer.p for layer in bank.modules() if isinstance(layer, nn.Dropout)}
    keeps = [(keep, keep.clone()) for name, keep in bank.named_buffers() if name.endswith("keep")]
    for layer in rates:
        layer.p = 0.0
    for keep, _ in keeps:
        keep.fill_(1)
    yield
    for layer, rate in rates.items():
        layer.p = rate
    for keep, saved in keeps:
        keep.copy_(saved)
