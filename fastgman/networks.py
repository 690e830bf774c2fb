"""The generator and the discriminators as plain torch.nn modules. Their parameter names are the checkpoint's."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .architecture import BASE_SIDE, NORM_EPS, NORM_MOMENTUM, Architecture

NORMAL_DEVIATION = 0.02


class Players(nn.Module):
    """A run's networks as they are before its first step, on the CPU, in float32."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        config = architecture.config
        with _seeded(config.seed):
            self.generator = _generator(architecture)
            self.discriminators = nn.ModuleList(_discriminator(architecture, i) for i in range(config.discriminators))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Draw from the seed, and leave the user's random state as it was."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        yield


def _generator(architecture: Architecture) -> nn.Sequential:
    """[B, latent_dim] -> [B, C, H, W] in [-1, 1]."""
    config, layers = architecture.config, architecture.generator_layers
    network = nn.Sequential()
    network.add_module("project", nn.Linear(config.latent_dim, config.width * BASE_SIDE**2, bias=False))
    network.add_module("unflatten", nn.Unflatten(1, (config.width, BASE_SIDE, BASE_SIDE)))
    for k, (fine, coarse, _) in enumerate(layers):
        network.add_module(f"norm{k}", nn.BatchNorm2d(coarse, NORM_EPS, NORM_MOMENTUM))
        network.add_module(f"relu{k}", nn.ReLU())
        # Batch norm would cancel the bias of any layer but the last.
        network.add_module(f"conv{k}", nn.ConvTranspose2d(coarse, fine, 4, 2, 1, bias=k == len(layers) - 1))
    network.add_module("tanh", nn.Tanh())
    return _initialised(network, he_slope=None)


def _discriminator(architecture: Architecture, index: int) -> nn.Sequential:
    """[B, C, H, W] -> logits [B]."""
    config, layers = architecture.config, architecture.discriminator_layers(index)
    network = nn.Sequential()
    for k, (fine, coarse, _) in enumerate(layers):
        network.add_module(f"conv{k}", nn.Conv2d(fine, coarse, 4, 2, 1))
        network.add_module(f"relu{k}", nn.LeakyReLU(config.slope) if config.slope else nn.ReLU())
        if any(architecture.dropout_rates):
            network.add_module(f"dropout{k}", nn.Dropout(architecture.dropout_rates[index]))
    network.add_module("flatten", nn.Flatten())
    network.add_module("head", nn.Linear(layers[-1].coarse_channels * layers[-1].coarse_side ** 2, 1))
    network.add_module("squeeze", nn.Flatten(0))
    return _initialised(network, he_slope=config.slope if config.init == "he" else None)


def _initialised(network: nn.Sequential, he_slope: float | None) -> nn.Sequential:
    for layer in network.float():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
            if he_slope is None:
                nn.init.normal_(layer.weight, std=NORMAL_DEVIATION)
            else:
                nn.init.kaiming_normal_(layer.weight, a=he_slope)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return network
