"""The layers through which the built-in networks see a class (Miyato and Koyama, 2018)."""

from math import sqrt

import torch
from torch import Tensor, nn


def one_hot(labels: Tensor, classes: int, like: Tensor) -> Tensor:
    """[...] -> [..., classes]. As in torch's own, a label out of range is an error, but none is read on the host."""
    return like.new_zeros(*labels.shape, classes).scatter(-1, labels[..., None].long(), 1)


def label_scale(latent_dim: int) -> float:
    """A latent's usual length, so that the label has as much say as the latent. It is whole, and so exact in bf16."""
    return float(round(sqrt(latent_dim / 3)))


def append_labels(latents: Tensor, labels: Tensor, classes: int) -> Tensor:
    """[B, L] and [B] -> [B, L + classes]. The next layer's last columns are then an embedding of the label."""
    return torch.cat([latents, label_scale(latents.shape[1]) * one_hot(labels, classes, latents)], 1)


class AppendLabels(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes

    def forward(self, latents: Tensor, labels: Tensor) -> Tensor:
        return append_labels(latents, labels, self.classes)


class ProjectionHead(nn.Linear):
    """A map [B, C, H, W] -> [B, 1]: a linear layer, plus the label's embedding times the map's sum over its pixels."""

    def __init__(self, channels: int, pixels: int, classes: int) -> None:
        super().__init__(channels * pixels, 1)
        self.embedding = nn.Parameter(torch.zeros(classes, channels))

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        projection = (nn.functional.embedding(labels, self.embedding) * x.sum((2, 3))).sum(1, keepdim=True)
        return super().forward(x.flatten(1)) + projection


class Conditional(nn.Sequential):
    """A Sequential that is called as `net(x, labels)`, with int64 labels [B]."""

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        for layer in self:
            x = call_layer(layer, x, labels)
        return x


def call_layer(layer: nn.Module, x: Tensor, labels: Tensor | None) -> Tensor:
    return layer(x, labels) if isinstance(layer, AppendLabels | ProjectionHead) else layer(x)


def network_inputs(x: Tensor, labels: Tensor | None) -> tuple[Tensor, ...]:
    """What any network of a run is called with, built in or the user's."""
    return (x,) if labels is None else (x, labels)
