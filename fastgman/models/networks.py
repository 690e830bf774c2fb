"""The generator and the discriminators as plain torch.nn modules. Their parameter names are the checkpoint's."""

from collections.abc import Sequence
from copy import deepcopy
from math import prod
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..utils.devices import CPU, seeded
from .conditioning import AppendLabels, Conditional, ProjectionHead, call_layer
from .layers import NORM_EPS, NORM_MOMENTUM, Layer
from .spec import RunSpec

NORMAL_DEVIATION = 0.02

AnyModule = TypeVar("AnyModule", bound=nn.Module)


class Networks(nn.Module):
    """A run's networks as they are before its first step, on the CPU, in float32: built in, or copies of the user's."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        own_generator, own_discriminators = spec.generator, spec.discriminators
        with seeded(spec.config.seed, CPU), CPU:
            self.generator = _generator(spec) if own_generator is None else copy_of(own_generator)
            self.discriminators = (
                built_in_discriminators(spec) if own_discriminators is None else copy_of(own_discriminators)
            )


def copy_of(module: AnyModule, device: torch.device | None = None, dtype: torch.dtype | None = None) -> AnyModule:
    """A deep copy, in which each buffer is contiguous and what layers shared is still shared."""
    # The hooks of spectral_norm and weight_norm leave tensors with a history on the module, which deepcopy refuses.
    attributes = [value for layer in module.modules() for value in vars(layer).values() if isinstance(value, Tensor)]
    copies = {id(tensor): tensor.detach().clone() for tensor in attributes if not tensor.is_leaf}
    # Module.to would give each layer a buffer of its own.
    for buffer in module.buffers():
        if nn.parameter.is_lazy(buffer):  # which deepcopy also refuses
            copies[id(buffer)] = nn.UninitializedBuffer()
        else:
            moved = buffer.detach().to(device, dtype if buffer.is_floating_point() else None)
            copies[id(buffer)] = moved.clone(memory_format=torch.contiguous_format)
    copy = deepcopy(module, copies)
    for weight in copy.parameters():
        if not weight.is_leaf:  # TorchScript copies a weight as a function of the original
            weight.detach_().requires_grad_()
    if device is not None:
        copy.to(device)  # users override this to move plain tensors, and often take no dtype and return nothing
    return nn.Module.to(copy, device, dtype)


def _generator(spec: RunSpec) -> nn.Sequential:
    """[B, latent_dim] -> [B, C, H, W] in [-1, 1]."""
    config, layers = spec.config, spec.generator_layers
    classes, first_map = len(spec.classes), (config.width, *layers[0].lo_res_size)
    network = Conditional() if classes else nn.Sequential()
    if classes:
        network.add_module("labels", AppendLabels(classes))
    network.add_module("project", nn.Linear(config.latent_dim + classes, prod(first_map), bias=False))
    network.add_module("unflatten", nn.Unflatten(1, first_map))
    for k, (hi_res, lo_res, _) in enumerate(layers):
        network.add_module(f"norm{k}", nn.BatchNorm2d(lo_res, NORM_EPS, NORM_MOMENTUM))
        network.add_module(f"relu{k}", nn.ReLU())
        # Batch norm would cancel the bias of any layer but the last.
        network.add_module(f"conv{k}", nn.ConvTranspose2d(lo_res, hi_res, 4, 2, 1, bias=k == len(layers) - 1))
    network.add_module("tanh", nn.Tanh())
    return _initialised(network, he_slope=None)


def built_in_discriminators(spec: RunSpec) -> nn.ModuleList:
    config, rates = spec.config, spec.dropout_rates
    he_slope = config.slope if config.init == "he" else None
    networks = nn.ModuleList()
    for index, rate in enumerate(rates):
        dropout = rate if any(rates) else None
        network = discriminator(spec.discriminator_layers(index), config.slope, dropout, len(spec.classes))
        networks.append(_initialised(network, he_slope))
    return networks


def discriminator(layers: Sequence[Layer], slope: float, dropout: float | None, classes: int = 0) -> nn.Sequential:
    """[B, C, H, W] -> logits [B]."""
    network = Conditional() if classes else nn.Sequential()
    for k, (hi_res, lo_res, _) in enumerate(layers):
        network.add_module(f"conv{k}", nn.Conv2d(hi_res, lo_res, 4, 2, 1))
        network.add_module(f"relu{k}", nn.LeakyReLU(slope) if slope else nn.ReLU())
        if dropout is not None:
            network.add_module(f"dropout{k}", nn.Dropout(dropout))
    _, channels, size = layers[-1]
    if classes:
        network.add_module("head", ProjectionHead(channels, prod(size), classes))
    else:
        network.add_module("flatten", nn.Flatten())
        network.add_module("head", nn.Linear(channels * prod(size), 1))
    network.add_module("squeeze", nn.Flatten(0))
    # The weights alone do not tell a bank the images' height from their width.
    vars(network)["image_shape"] = (layers[0].hi_res_channels, *(2 * side for side in layers[0].lo_res_size))
    return network


def forward_with_masks(
    network: nn.Module, images: Tensor, masks: Sequence[Tensor], labels: Tensor | None = None
) -> Tensor:
    """A built-in discriminator's logits, with given dropout masks [H, W, B, C] in place of its own draws."""
    x, remaining = images, iter(masks)
    for layer in network.children():
        if isinstance(layer, nn.Dropout):
            x = x * next(remaining).permute(2, 3, 0, 1) / (1 - layer.p)
        else:
            x = call_layer(layer, x, labels)
    return x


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
