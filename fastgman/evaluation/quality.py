"""Scores of generated images against real ones."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..config.rules import OFF, SEED, integer, one_of
from ..config.settings import IMAGE_SIZES, METRICS
from ..data.images import Reading
from ..data.labels import GivenLabels, as_labels, load_labels
from ..data.samples import is_image_shape, load_samples
from ..data.sources import Source
from ..errors import DataError, RunError
from ..runs.run import Run
from ..utils.devices import choose_device, deterministic_mode
from ..utils.digests import digest_of
from ..utils.run_files import CHECKPOINT
from .classifier import classifier_for
from .gmam import RunLike, as_run
from .inception import Inception, inception_scores

_USUAL_COUNT = {"inception": 50_000, "classifier": 10_000}
_AT_ONCE = {"inception": 50, "classifier": 500}
_COVERED = 0.2  # a class is covered when it has this much of its share among the real images


class _Prepared(NamedTuple):
    network: nn.Module
    real_features: Tensor
    identity: str


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Between Gaussians fitted to two sets of features [n, D]. It is finite when a covariance is singular."""

    def root(features: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(torch.atleast_2d(features.T.cov()))
        return vectors * values.clamp_min(0).sqrt()

    first, second = first.double(), second.double()
    a, b = root(first), root(second)  # with covariances A = aaᵀ and B = bbᵀ, tr √(AB) sums the singular values of aᵀb
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a.T @ b).sum()
    return max(float((first.mean(0) - second.mean(0)).square().sum() + spread), 0.0)


class Evaluator:
    """Scores runs or images against one set of real images, whose features it computes once for each shape.

    Args:
        data: the real images, as `load_images` takes them.
        metric: "inception" for FID, the Inception score and KID; "classifier" for scores in the features of a small
            classifier of the labelled data; or "auto", which is the latter where there are labels.
        count: how many images to score, and how many real ones at most; by default 50,000 or 10,000 respectively.
        labels: a class for each real image, if the data do not bring their own.
        inception_weights: a local copy of torch-fidelity's Inception weights.
    """

    def __init__(
        self,
        data: Source | Reading,
        metric: str = "auto",
        *,
        count: int | None = None,
        seed: int = 0,
        labels: GivenLabels | None = None,
        inception_weights: str | PathLike[str] | None = None,
        device: str | torch.device | None = None,
        progress: bool = False,
    ) -> None:
        metric, count = one_of(*METRICS).check("metric", metric), (integer(2) | OFF).check("count", count)
        self._data, self._seed, self._progress = Reading.of(data, progress), SEED.check("seed", seed), progress
        self._device = choose_device(device)
        if metric == "inception" or (metric == "auto" and inception_weights is not None):
            self._labels = None
        else:
            found = load_labels(self._data) if labels is None else as_labels(labels)
            self._labels = None if found is None else found.indices
        if metric == "classifier" and self._labels is None:
            raise DataError("the classifier's scores need labels of two or more classes, and the data bring none")
        self.metric = "inception" if self._labels is None else "classifier"
        self._inception = Inception(inception_weights) if self._labels is None else None
        self._count = count or _USUAL_COUNT[self.metric]
        self._by_shape: dict[tuple[int, ...], _Prepared] = {}

    def score(self, run: Run) -> dict[str, float]:
        """Of the uint8 images that `run.sample` gives. The first entry is the distance, for which lower is better."""
        return self._scores(run.batches(self._count, self._seed), _image_shape(run), self._count)

    def score_images(self, images: Source) -> dict[str, float]:
        """Of `count` of them, chosen at random, at the largest allowed side that they fill."""
        pixels = Reading(images, progress=self._progress).images(None, largest_default=IMAGE_SIZES[-1])
        return self._scores(self._some_of(pixels), tuple(pixels.shape[1:]), min(len(pixels), self._count))

    def identity(self, run: Run) -> str:
        """Scores can be compared only where this is the same."""
        return self._prepared(_image_shape(run)).identity

    def _some_of(self, images: Tensor) -> Iterator[Tensor]:
        chosen = torch.randperm(len(images), generator=torch.Generator().manual_seed(self._seed))[: self._count]
        return (images[part] for part in chosen.split(_AT_ONCE[self.metric]))

    def _scores(self, batches: Iterable[Tensor], shape: tuple[int, ...], count: int) -> dict[str, float]:
        if count < 2:
            raise DataError("scores need at least two images")
        network, real, _ = self._prepared(shape)
        features, logits = self._features(network, batches, count)
        if self._labels is None:
            return {"fid": frechet_distance(real, features), **inception_scores(real, features, logits)}
        chances = logits.double().softmax(1)
        divergences = (torch.xlogy(chances, chances) - torch.xlogy(chances, chances.mean(0))).sum(1)
        shares, real_shares = (
            each.bincount(minlength=logits.shape[1]) / len(each) for each in (logits.argmax(1), self._labels)
        )
        return {
            "classifier_distance": frechet_distance(real, features),
            "classifier_score": float(divergences.mean().exp()),
            "classes_covered": int((shares >= _COVERED * real_shares).sum()),
            "classes": len(shares),
            "least_class_share": float(shares.min()),
            "classifier_accuracy": float(network.get_buffer("accuracy")),
        }

    def _prepared(self, shape: tuple[int, ...]) -> _Prepared:
        if shape not in self._by_shape:
            images = load_samples(self._data, shape, any_numbers=False, converts=True)
            if len(images) < 2:
                raise DataError("scores need at least two real images")
            if self._labels is not None and len(self._labels) != len(images):
                raise DataError(f"there are {len(images):,} images and {len(self._labels):,} labels")
            network = self._inception if self._labels is None else classifier_for(images, self._labels)
            assert network is not None
            features, _ = self._features(network.to(self._device), self._some_of(images), min(len(images), self._count))
            digest = digest_of(next(network.parameters()).cpu(), *self._some_of(images))[:8]
            self._by_shape[shape] = _Prepared(network, features, f"{self.metric}-{self._count}-{self._seed}-{digest}")
        return self._by_shape[shape]

    def _features(self, network: nn.Module, batches: Iterable[Tensor], count: int) -> tuple[Tensor, Tensor]:
        outputs = []
        bar = tqdm(desc="features", total=count, unit="image", delay=1, leave=False, disable=not self._progress)
        with deterministic_mode(self._device), torch.no_grad(), bar:
            for part in (part for batch in batches for part in batch.split(_AT_ONCE[self.metric])):
                outputs.append([output.cpu() for output in network(part.to(self._device))])
                bar.update(len(part))
        features, logits = map(torch.cat, zip(*outputs, strict=True))
        return features, logits


def _image_shape(run: Run) -> tuple[int, ...]:
    shape = run.spec.shape
    if not (run.spec.pixels and is_image_shape(shape)):
        raise RunError(f"only runs that make images can be scored, and this one makes samples of shape {shape}")
    return shape


def evaluate(run: RunLike | Source, data: Source | Reading, metric: str = "auto", **options: Any) -> dict[str, float]:
    """Score a run (a folder, checkpoint, `Run` or `Trainer`) or a set of images. The options are `Evaluator`'s."""
    if isinstance(run, str | PathLike):
        path = Path(run).expanduser()
        is_run = path.suffix == ".safetensors" or (path / CHECKPOINT).exists()
    else:
        is_run = isinstance(run, Run) or hasattr(run, "snapshot")
    subject: Any = run
    if is_run:
        subject = as_run(subject, options.get("device"))
    evaluator = Evaluator(data, metric, **options)
    return evaluator.score(subject) if is_run else evaluator.score_images(subject)
