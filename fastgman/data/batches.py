"""A step's random inputs. Each is a function of (seed, update, purpose), the same on every backend and device."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..method.augmentation import DRAWS, Augmentation
from ..method.inputs import Inputs
from ..method.penalties import MIXED, WeightedPenalty
from ..models.layers import DROPOUT_LEVELS, Layer
from ..models.spec import RunSpec
from ..models.state import Batch
from ..ops import Ops
from ..ops.random import key_of
from .feeds import Feed

# The names of a pass's random streams begin with one of these, so the generator's own pass draws afresh.
_CRITIC_PASS, _GENERATOR_PASS = "", "generator's "


def new_masks(layers: tuple[Layer, ...], levels: Tensor, blocks: int, batch: int) -> tuple[Tensor, ...]:
    """For each layer, a map for `dropout_masks` to fill."""
    return tuple(levels.new_empty(len(levels), blocks, *size, batch, channels) for _, channels, size in layers)


def drop_levels(rates: tuple[float, ...], device: torch.device) -> Tensor:
    """uint8 [G]: a unit is dropped when its random byte is below this."""
    return torch.tensor([round(rate * DROPOUT_LEVELS) for rate in rates], dtype=torch.uint8, device=device)


class Pass(NamedTuple):
    """One forward pass of the discriminators."""

    inputs: Inputs
    labels: Tensor | None  # int64 [N, B], the same for every block
    penalty: WeightedPenalty | None
    masks: list[tuple[Tensor, ...]]  # by family and layer, for the images of all blocks; no layers without dropout


class Draws:
    """Methods take the number of discriminator updates done, as an int64 tensor on the feed's device."""

    def __init__(self, spec: RunSpec, feed: Feed, ops: Ops, rank: int = 0) -> None:
        self._config, self._feed, self._ops, self._rank = spec.config, feed, ops, rank
        self._families, self._drops = spec.families, any(spec.dropout_rates)
        self._levels = [drop_levels(spec.dropout_rates[family.rows], feed.device) for family in self._families]
        self._mask_keys = {
            prefix: self._keys_of_layers(f"{prefix}dropout") for prefix in (_CRITIC_PASS, _GENERATOR_PASS)
        }
        self._mask_buffers: dict[int, list[tuple[Tensor, ...]]] = {}

    def batch(self, update: Tensor, given: Batch, critic_step: int) -> Batch:
        """The inputs of one of a step's critic steps: those that are given, and the others drawn."""
        real, latents, labels = (None if tensor is None else tensor[critic_step] for tensor in given)
        if latents is None:
            latents = self._uniform("latents", update, self._config.images_per_step, self._config.latent_dim)
        if real is None:
            labels = self._feed.take_labels(update)
            real = self._feed.take(update)
        return Batch(real, latents, labels)

    def critic_pass(self, update: Tensor, batch: Batch, fake: Tensor, penalty: WeightedPenalty | None) -> Pass:
        """With fakes [batches, B, ...], for an update of the discriminators, which the generator's may share."""
        return self._pass(_CRITIC_PASS, update, batch, fake, penalty)

    def generator_pass(self, update: Tensor, batch: Batch, fake: Tensor) -> Pass:
        """For an update of the generator alone."""
        return self._pass(_GENERATOR_PASS, update, batch, fake, None)

    def _pass(self, prefix: str, update: Tensor, batch: Batch, fake: Tensor, penalty: WeightedPenalty | None) -> Pass:
        count, (batches, batch_size) = self._config.discriminators, fake.shape[:2]
        inputs = Inputs(batch.real.unflatten(0, (batches, batch_size)), fake)
        if penalty and MIXED in penalty.kind.blocks:
            inputs = inputs._replace(mix=self._uniform("mix", update, batches, batch_size))
        if kinds := self._config.augment:
            draws = self._uniform(f"{prefix}augmentation", update, inputs.block_count, count, batch_size, DRAWS)
            inputs = inputs._replace(augmentation=Augmentation(kinds, draws))
        labels = None if batch.labels is None else batch.labels.view(batches, batch_size).expand(count, -1)
        return Pass(inputs, labels, penalty, self._masks(prefix, update, inputs.block_count))

    def _masks(self, prefix: str, update: Tensor, blocks: int) -> list[tuple[Tensor, ...]]:
        """They last until the next pass."""
        if not self._drops:
            return [() for _ in self._families]
        if blocks not in self._mask_buffers:
            self._mask_buffers[blocks] = [
                new_masks(family.layers, levels, blocks, self._config.batch_size)
                for family, levels in zip(self._families, self._levels, strict=True)
            ]
        for keys, levels, masks in zip(self._mask_keys[prefix], self._levels, self._mask_buffers[blocks], strict=True):
            self._ops.dropout_masks(keys, update, levels, masks)
        return self._mask_buffers[blocks]

    def _keys_of_layers(self, purpose: str) -> list[Tensor]:
        """For each family, a key for each layer."""
        return [
            torch.tensor([self._key(f"{purpose} {i} {k}") for k in range(len(family.layers))], device=self._feed.device)
            for i, family in enumerate(self._families)
        ]

    def _uniform(self, purpose: str, update: Tensor, *shape: int) -> Tensor:
        return self._ops.uniform(self._key(purpose), update, shape)

    def _key(self, purpose: str) -> int:
        return key_of(self._config.seed, purpose, self._rank)
