"""What a generator is asked for: latents, drawn or given, their labels, and walks between them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..config.rules import OFF, SEED, integer
from ..data.labels import label_indices
from ..errors import SettingError
from ..models.spec import RunSpec
from ..ops.random import key_of


class Inputs(NamedTuple):
    """The inputs of n samples."""

    latents: Tensor  # float32 [n, latent_dim]
    labels: Tensor | None  # int64 [n]: positions in the run's classes, if it has any


class Request:
    """The checked arguments of one call for samples. It hands out their inputs in order, any number at a time.

    All is drawn on the CPU, so that a seed means the same inputs on every device. Labels have a generator of their own,
    so that they leave the latents as they are.
    """

    def __init__(
        self,
        spec: RunSpec,
        count: int | None,
        seed: int | None,
        label: Any = None,
        latents: Any = None,
        between: int | None = None,
    ) -> None:
        self._spec = spec
        self.between = (integer(2) | OFF).check("between", between)
        self._latents = None if latents is None else _checked_latents(latents, spec.config.latent_dim)
        self._labels = None if label is None else _checked_labels(label, spec.classes)
        count = self._count(count)
        self.total = count * (self.between or 1)  # samples
        self.seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else SEED.check("seed", seed)
        self._latent_source = torch.Generator().manual_seed(self.seed if latents is None else 0)
        self._label_source = torch.Generator().manual_seed(key_of(self.seed, "labels"))
        self._taken = 0
        if self.between:
            self._ends = Inputs(self._next_latents(count + 1), self._next_labels(count))

    def take(self, most: int) -> Inputs:
        """The inputs of the next samples."""
        count = min(most, self.total - self._taken)
        if self.between:
            inputs = self._next_frames(count, self.between)
        else:
            inputs = Inputs(self._next_latents(count), self._next_labels(count))
        self._taken += count
        return inputs

    def filled(self, inputs: Inputs, batch: int) -> Inputs:
        """The last inputs, with more behind them up to a multiple of `batch`.

        They are those that a larger count would draw, since a user's generator may use its batch's statistics.
        """
        latents, labels = inputs
        missing = -len(latents) % batch
        if labels is not None:
            more = self._drawn_labels(missing) if self._labels is None else labels[-1].repeat(missing)
            labels = torch.cat([labels, more])
        return Inputs(torch.cat([latents, self._drawn_latents(missing)]), labels)

    def _count(self, count: int | None) -> int:
        """The number of samples or walks, on which all the arguments must agree."""
        counts = {} if count is None else {"count": integer(1).check("count", count)}
        if self._latents is not None:
            counts["latents"] = len(self._latents) - bool(self.between)
        if self._labels is not None and self._labels.dim():
            counts["label"] = len(self._labels)
        if not counts:
            raise SettingError("give a count, latents, or a list of labels")
        kind = "walks, each from one latent to the next" if self.between else "samples"
        if len(set(counts.values())) > 1:
            asked = " and ".join(f"{name} for {number:,}" for name, number in counts.items())
            raise SettingError(f"the arguments ask for different numbers of {kind}: {asked}")
        name, count = counts.popitem()
        if count < 1:
            raise SettingError(f"there are too few values in {name}: they ask for no {kind}")
        return count

    def _next_latents(self, count: int) -> Tensor:
        return self._drawn_latents(count) if self._latents is None else self._latents[self._taken :][:count]

    def _drawn_latents(self, count: int) -> Tensor:
        shape = (count, self._spec.config.latent_dim)
        return torch.rand(shape, generator=self._latent_source, dtype=torch.float32, device="cpu").mul_(2).sub_(1)

    def _next_labels(self, count: int) -> Tensor | None:
        if self._labels is not None:
            return self._labels[self._taken :][:count] if self._labels.dim() else self._labels.repeat(count)
        return self._drawn_labels(count) if self._spec.classes else None

    def _drawn_labels(self, count: int) -> Tensor:
        """Each is the label of a random training image."""
        bounds = torch.tensor(self._spec.class_counts, device="cpu").cumsum(0)
        images = torch.randint(int(bounds[-1]), (count,), generator=self._label_source, device="cpu")
        return torch.searchsorted(bounds, images, right=True)

    def _next_frames(self, count: int, between: int) -> Inputs:
        """A walk is an arc. On a straight line the middle would be 30% shorter than any latent that training draws."""
        frames = torch.arange(self._taken, self._taken + count, device="cpu")
        walks = frames // between
        angles = torch.linspace(0, torch.pi / 2, between, dtype=torch.float32, device="cpu")[frames % between, None]
        ends, labels = self._ends
        latents = angles.cos() * ends[walks] + angles.sin() * ends[walks + 1]
        return Inputs(latents, None if labels is None else labels[walks])


def _checked_latents(given: Any, latent_dim: int) -> Tensor:
    """float32 [n, latent_dim] on the CPU. A convolutional generator's [n, latent_dim, 1, 1] is taken too."""
    if isinstance(given, np.ndarray) and given.dtype.kind == "f":
        given = torch.from_numpy(given.astype(np.float32, order="C"))
    wanted = f"latents must be a floating-point tensor or array of shape [n, {latent_dim}]"
    if not isinstance(given, Tensor) or not given.is_floating_point():
        raise SettingError(f"{wanted}; got {getattr(given, 'dtype', type(given).__name__)}")
    if given.shape[1:] not in ((latent_dim,), (latent_dim, 1, 1)):
        raise SettingError(f"{wanted}; got {list(given.shape)}")
    latents = given.detach().flatten(1).to("cpu", torch.float32, copy=True)
    if not latents.isfinite().all():
        raise SettingError("latents must be finite; they hold NaN or infinity")
    return latents


def _checked_labels(given: Any, classes: tuple[str, ...]) -> Tensor:
    """int64 [] for one label, or [n]."""
    if not classes:
        raise SettingError("this run has no classes, so it takes no label; train one with conditional=True")
    labels = label_indices(classes, given)
    if labels.dim() > 1:
        raise SettingError(f"label must be one label, or one for each sample; got shape {list(labels.shape)}")
    return labels
