"""A step's random inputs. Each is a function of (seed, update, purpose), the same on every backend and device."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..method.penalties import MIXED, WeightedPenalty
from ..models.spec import DROPOUT_LEVELS, Layer, RunSpec
from ..models.state import Batch
from ..ops import Ops
from ..ops.random import key_of
from .feeds import Feed

_CRITICS_MASKS, _GENERATORS_MASKS = "dropout", "generator's dropout"


def new_masks(layers: tuple[Layer, ...], levels: Tensor, blocks: int, batch: int) -> tuple[Tensor, ...]:
    """For each layer, a map for `dropout_masks` to fill."""
    return tuple(levels.new_empty(len(levels), blocks, side, side, batch, channels) for _, channels, side in layers)


def drop_levels(rates: tuple[float, ...], device: torch.device) -> Tensor:
    """uint8 [G]: a unit is dropped when its random byte is below this."""
    return torch.tensor([round(rate * DROPOUT_LEVELS) for rate in rates], dtype=torch.uint8, device=device)


class Pass(NamedTuple):
    """What the discriminators are shown in one forward pass."""

    blocks: list[Tensor]  # each [batches, B, ...]: real, fake and, for the gradient penalty, mixed
    penalty: WeightedPenalty | None
    masks: list[tuple[Tensor, ...]]  # by family and layer, for the images of all blocks; no layers without dropout


class Draws:
    """Methods take the number of discriminator updates done, as an int64 tensor on the feed's device."""

    def __init__(self, spec: RunSpec, feed: Feed, ops: Ops, rank: int = 0) -> None:
        self._config, self._feed, self._ops, self._rank = spec.config, feed, ops, rank
        self._families, self._drops = spec.families, any(spec.dropout_rates)
        self._penalty = spec.penalty
        self._levels = [drop_levels(spec.dropout_rates[family.rows], feed.device) for family in self._families]
        self._mask_keys = {
            purpose: [
                torch.tensor([self._key(f"{purpose} {i} {k}") for k in range(len(family.layers))], device=feed.device)
                for i, family in enumerate(self._families)
            ]
            for purpose in (_CRITICS_MASKS, _GENERATORS_MASKS)
        }
        self._mask_buffers: dict[int, list[tuple[Tensor, ...]]] = {}

    def batch(self, update: Tensor, given: Batch, turn: int) -> Batch:
        """The inputs of a step's update number `turn`: those that are given, and the others drawn."""
        batch = Batch(*(None if tensor is None else tensor[turn] for tensor in given))
        if batch.real is None:
            batch = batch._replace(real=self._feed.take(update))
        if batch.latents is None:
            shape = self._config.images_per_step, self._config.latent_dim
            batch = batch._replace(latents=self._uniform("latents", update, shape))
        return batch

    def critic_pass(self, update: Tensor, batch: Batch, fake: Tensor) -> Pass:
        """From reals [M, ...] and fakes [batches, B, ...], for a critics' update, which the generator's may share."""
        blocks = [batch.real.to(fake.dtype).reshape(fake.shape), fake]
        if self._penalty and MIXED in self._penalty.kind.blocks:
            shares = self._uniform("mix", update, (*fake.shape[:2], *(1,) * (fake.dim() - 2))).add_(1).div_(2)
            blocks.append(torch.lerp(fake.detach(), blocks[0], 1 - shares.to(fake.dtype)))  # in the fakes' layout
        return Pass(blocks, self._penalty, self._masks(_CRITICS_MASKS, update, len(blocks)))

    def generator_pass(self, update: Tensor, batch: Batch, fake: Tensor) -> Pass:
        """For an update of the generator alone."""
        return Pass(
            [batch.real.to(fake.dtype).reshape(fake.shape), fake], None, self._masks(_GENERATORS_MASKS, update, 2)
        )

    def _masks(self, purpose: str, update: Tensor, blocks: int) -> list[tuple[Tensor, ...]]:
        """They last until the next pass."""
        if not self._drops:
            return [() for _ in self._families]
        if blocks not in self._mask_buffers:
            self._mask_buffers[blocks] = [
                new_masks(family.layers, levels, blocks, self._config.batch_size)
                for family, levels in zip(self._families, self._levels, strict=True)
            ]
        for keys, levels, masks in zip(self._mask_keys[purpose], self._levels, self._mask_buffers[blocks], strict=True):
            self._ops.dropout_masks(keys, update, levels, masks)
        return self._mask_buffers[blocks]

    def _uniform(self, purpose: str, update: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self._ops.uniform(self._key(purpose), update, shape)

    def _key(self, purpose: str) -> int:
        return key_of(self._config.seed, purpose, self._rank)
