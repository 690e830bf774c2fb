"""A step's random inputs. Each is a function of (seed, update, purpose), the same on every backend and device."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from .architecture import DROPOUT_LEVELS, Architecture, Layer
from .feeds import Feed
from .formulas import as_network_input
from .ops import Ops
from .ops.random import key_of
from .penalties import MIXED


class Bits:
    """Random bits by purpose. A draw overwrites the last one for its purpose."""

    def __init__(self, seed: int, ops: Ops) -> None:
        self._seed, self._ops = seed, ops
        self._words: dict[str, Tensor] = {}

    def draw(self, purpose: str, update: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if purpose not in self._words:
            self._words[purpose] = update.new_empty(-(-prod(shape) * dtype.itemsize // 8))
        self._ops.random_words(key_of(self._seed, purpose), update, self._words[purpose])
        return self._words[purpose].view(dtype)[: prod(shape)].view(shape)

    def masks(
        self, purpose: str, update: Tensor, layers: tuple[Layer, ...], blocks: int, batch: int, drop: Tensor
    ) -> list[Tensor]:
        """For each layer, a uint8 map: 1 where dropout keeps a unit. `drop` comes from `drop_levels`."""
        shapes = [(len(drop), blocks, side, side, batch, channels) for _, channels, side in layers]
        least = drop.view(-1, 1, 1, 1, 1, 1)
        return [self.draw(f"{purpose} {k}", update, shape, torch.uint8).ge_(least) for k, shape in enumerate(shapes)]


def drop_levels(rates: tuple[float, ...], device: torch.device) -> Tensor:
    """uint8 [G]: a unit is dropped when its random byte is below this."""
    return torch.tensor([round(rate * DROPOUT_LEVELS) for rate in rates], dtype=torch.uint8, device=device)


class Pass(NamedTuple):
    """What the discriminators are shown in one forward pass."""

    blocks: list[Tensor]  # each [batches, B, ...]: real, fake and, for the gradient penalty, mixed
    penalised: range  # which blocks
    masks: list[list[Tensor]]  # by family and layer, for the images of all blocks; no layers without dropout


class Draws:
    """Methods take the number of discriminator updates done, as an int64 tensor on the feed's device."""

    def __init__(self, architecture: Architecture, feed: Feed, ops: Ops) -> None:
        self._architecture, self._config, self._feed = architecture, architecture.config, feed
        self._bits = Bits(self._config.seed, ops)
        self._drop = drop_levels(architecture.dropout_rates, feed.device)

    def real(self, update: Tensor) -> Tensor:
        """float32 [M, ...], with pixels in [-1, 1]."""
        return as_network_input(self._feed.take(update))

    def latents(self, update: Tensor) -> Tensor:
        """float32 [M, latent_dim], uniform on [-1, 1]."""
        return self._uniform("latents", update, (self._config.images_per_step, self._config.latent_dim))

    def critic_pass(self, update: Tensor, real: Tensor, fake: Tensor) -> Pass:
        """From reals [M, ...] and fakes [batches, B, ...], for a critics' update, which the generator's may share."""
        blocks, penalised = [real.to(fake.dtype).reshape(fake.shape), fake], self._config.penalised_blocks
        if MIXED in penalised:
            shares = self._uniform("mix", update, (*fake.shape[:2], *(1,) * (fake.dim() - 2))).add_(1).div_(2)
            blocks.append(torch.lerp(fake.detach(), blocks[0], 1 - shares.to(fake.dtype)))  # in the fakes' layout
        return Pass(blocks, penalised, self._masks("dropout", update, len(blocks)))

    def generator_pass(self, update: Tensor, real: Tensor, fake: Tensor) -> Pass:
        """For an update of the generator alone."""
        return Pass(
            [real.to(fake.dtype).reshape(fake.shape), fake], range(0), self._masks("generator's dropout", update, 2)
        )

    def _masks(self, purpose: str, update: Tensor, blocks: int) -> list[list[Tensor]]:
        drops, size = any(self._architecture.dropout_rates), (blocks, self._config.batch_size)
        return [
            self._bits.masks(f"{purpose} {i}", update, family.layers, *size, self._drop[family.rows]) if drops else []
            for i, family in enumerate(self._architecture.families)
        ]

    def _uniform(self, purpose: str, update: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self._bits.draw(purpose, update, shape, torch.int32).float().mul_(2.0**-31)
