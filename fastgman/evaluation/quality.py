"""Scores of generated images against real ones."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..config.rules import OFF, SEED, integer
from ..config.settings import METRIC
from ..data.images import Reading
from ..data.labels import GivenLabels, Labels, as_labels, load_labels
from ..data.samples import is_image_shape, load_samples
from ..data.sources import Source, name_of
from ..errors import DataError, RunError, SettingError
from ..runs.run import Run
from ..utils.devices import CPU, choose_device, deterministic_mode, seeded
from ..utils.digests import digest_of
from .classifier import class_scores, classifier_for, label_agreement
from .distances import are_copies, frechet_distance, mirrored, precision_and_recall, squared_radii, thumbnails
from .inception import Inception, inception_scores
from .subjects import OWN_DATA, Data, RunLike, as_run, data_for, is_run
from .timm_features import TimmFeatures

_LEAST_SEARCHED, _SEARCHED_ONE_IN = 500, 10  # of the samples, each of which is compared with every real image


class _Kind(NamedTuple):
    distance: str  # the name of the first score
    usual_count: int
    at_once: int


_KINDS = {
    "inception": _Kind("fid", 50_000, 50),
    "classifier": _Kind("classifier_distance", 10_000, 500),
    "timm": _Kind("timm_distance", 10_000, 50),
}


class _Real(NamedTuple):
    """What is kept of the real images at one shape. The tensors are on the CPU."""

    network: nn.Module  # uint8 images -> features and logits
    features: Tensor  # [real_count, D]
    radii: Tensor  # [real_count]
    thumbnails: Tensor  # of every image
    identity: str


class _Seen(NamedTuple):
    """What a network made of some images, on the CPU."""

    features: Tensor
    logits: Tensor
    thumbnails: Tensor  # of the first few


class Evaluator:
    """Scores runs or images against one set of real images, whose features it computes once for each shape.

    Args:
        data: the real images, as `load_images` takes them.
        metric: "inception" for FID, the Inception score and KID; "timm:NAME" for a Fréchet distance in the features of
            that timm model; "classifier" for scores in the features of a small classifier of the labelled data; or
            "auto", which is "classifier" where there are labels and "inception" elsewhere.
        count: how many images to score; by default 50,000 for "inception" and otherwise 10,000.
        real_count: how many real images to compare them with at most; by default `count`.
        labels: a class for each real image, if the data do not bring their own.
        inception_weights: a local copy of torch-fidelity's Inception weights.
    """

    def __init__(
        self,
        data: Source | Reading,
        metric: str = "auto",
        *,
        count: int | None = None,
        real_count: int | None = None,
        seed: int = 0,
        labels: GivenLabels | None = None,
        inception_weights: str | PathLike[str] | None = None,
        device: str | torch.device | None = None,
        progress: bool = False,
    ) -> None:
        metric = METRIC.check("metric", metric)
        count = (integer(2) | OFF).check("count", count)
        real_count = (integer(2) | OFF).check("real_count", real_count)
        self._seed, self._device, self._progress = SEED.check("seed", seed), choose_device(device), progress
        self.reading = Reading.of(data, progress)

        self._labels: Labels | None = None
        if metric == "classifier" or (metric == "auto" and inception_weights is None):
            self._labels = load_labels(self.reading) if labels is None else as_labels(labels)
        if metric == "classifier" and self._labels is None:
            raise DataError("the classifier's scores need labels of two or more classes, and the data bring none")
        if metric == "auto":
            metric = "inception" if self._labels is None else "classifier"
        self.metric = metric

        kind, _, model = metric.partition(":")
        if kind == "timm" and inception_weights is not None:
            raise SettingError(f"inception_weights are for metric='inception', not for {metric!r}")
        self._kind = _KINDS[kind]
        self._count = count or self._kind.usual_count
        self._real_count = real_count or self._count
        # The keywords that build this evaluator again from `reading`, as a run's folder keeps them.
        self.options = {
            "metric": metric,
            "count": self._count,
            "real_count": self._real_count,
            "seed": self._seed,
            "inception_weights": inception_weights and str(Path(inception_weights).expanduser().absolute()),
        }
        self._pretrained: nn.Module | None = None
        if self._labels is None:
            with deterministic_mode(CPU), seeded(None, CPU):  # Building a network draws from the global generator.
                self._pretrained = TimmFeatures(model) if model else Inception(inception_weights)
        self._by_shape: dict[tuple[int, ...], _Real] = {}

    def score(self, run: Run) -> dict[str, float]:
        """Score the uint8 images that `run.sample` gives. The first entry is the distance, and lower is better."""
        real, asked = self._real(_image_shape(run)), []

        def images() -> Iterator[Tensor]:
            for batch, labels in run.labelled_batches(self._count, self._seed):
                asked.extend([] if labels is None else labels.tolist())
                yield batch

        seen = self._read(real.network, images(), self._count)
        scores = self._scores(real, seen, run.config.mirror)
        if asked and self._labels is not None:
            scores |= label_agreement(seen.logits, self._labels.classes, [run.classes[index] for index in asked])
        return scores

    def score_images(self, images: Source) -> dict[str, float]:
        """Score `count` of the images, chosen at random, at their own size and in the real images' channels."""
        reading = Reading(images, progress=self._progress)
        _, _, height, width = reading.images(None, own_size=True).shape
        channels = self.reading.images((height, width)).shape[1]
        pixels = reading.images((height, width), channels)
        if len(pixels) < 2:
            raise DataError("scores need at least two images")
        real, count = self._real((channels, height, width)), min(len(pixels), self._count)
        return self._scores(real, self._read(real.network, self._some_of(pixels, count), count), mirror=False)

    def identity(self, run: Run) -> str:
        """Names the measure. Scores can be compared only where this is the same."""
        return self._real(_image_shape(run)).identity

    def _some_of(self, images: Tensor, count: int) -> Iterator[Tensor]:
        source = torch.Generator().manual_seed(self._seed)
        chosen = torch.randperm(len(images), generator=source, device=CPU)[:count]
        return (images[part] for part in chosen.split(self._kind.at_once))

    def _scores(self, real: _Real, seen: _Seen, mirror: bool) -> dict[str, float]:
        device, (features, logits, small) = self._device, seen
        with deterministic_mode(device):
            scores = {self._kind.distance: frechet_distance(real.features, features)}
            scores |= precision_and_recall(real.features.to(device), real.radii.to(device), features.to(device))
            small, training = small.to(device), real.thumbnails.to(device)
            copies = are_copies(small, training)
            if mirror:  # Such a run was also trained on each image's mirror image.
                copies |= are_copies(mirrored(small), training)
            scores["memorisation"] = int(copies.sum()) / len(copies)
            if self._labels is not None:
                scores |= class_scores(real.network, logits, self._labels.indices)
            elif self.metric == "inception":
                scores |= inception_scores(real.features, features, logits)
        return scores

    def _real(self, shape: tuple[int, ...]) -> _Real:
        if shape not in self._by_shape:
            images = load_samples(self.reading, shape, any_numbers=False, converts=True)
            if len(images) < 2:
                raise DataError("scores need at least two real images")
            network = self._network_for(images).to(self._device)
            count = min(len(images), self._real_count)
            features = self._read(network, self._some_of(images, count), count).features
            with deterministic_mode(self._device):
                radii = squared_radii(features.to(self._device)).cpu()
            digest = digest_of(next(network.parameters()).detach().cpu(), *self._some_of(images, count))[:8]
            identity = f"{self.metric}-{self._count}-{self._seed}-{digest}"
            self._by_shape[shape] = _Real(network, features, radii, thumbnails(images), identity)
        return self._by_shape[shape]

    def _network_for(self, images: Tensor) -> nn.Module:
        if self._pretrained is not None:
            return self._pretrained
        assert self._labels is not None
        if len(self._labels.indices) != len(images):
            raise DataError(f"there are {len(images):,} images and {len(self._labels.indices):,} labels")
        return classifier_for(images, self._labels.indices)

    def _read(self, network: nn.Module, batches: Iterable[Tensor], count: int) -> _Seen:
        kept = max(_LEAST_SEARCHED, count // _SEARCHED_ONE_IN)
        outputs: list[Tensor] = []
        small, done = [], 0
        bar = tqdm(desc="features", total=count, unit="image", delay=1, leave=False, disable=not self._progress)
        with deterministic_mode(self._device), torch.no_grad(), bar:
            for part in (part for batch in batches for part in batch.split(self._kind.at_once)):
                found = network(part.to(self._device))
                outputs = outputs or [torch.empty(count, each.shape[1], dtype=each.dtype, device=CPU) for each in found]
                for whole, each in zip(outputs, found, strict=True):
                    whole[done : done + len(part)] = each
                if done < kept:
                    small.append(thumbnails(part))
                done += len(part)
                bar.update(len(part))
        features, logits = outputs
        return _Seen(features, logits, torch.cat(small)[:kept])


def makes_images(run: Run) -> bool:
    return run.spec.pixels and is_image_shape(run.spec.shape)


def _image_shape(run: Run) -> tuple[int, ...]:
    if not makes_images(run):
        raise RunError(f"only runs that make images can be scored, and this one's samples have shape {run.spec.shape}")
    return run.spec.shape


def evaluate(run: RunLike | Source, data: Data = OWN_DATA, metric: str = "auto", **options: Any) -> dict[str, float]:
    """Score a run (a folder, checkpoint, `Run` or `Trainer`) or a set of images. The options are `Evaluator`'s.

    `data` has the real images. By default they are the run's training data, and None gives the demo digits.
    """
    subject: Any = run
    runs = [as_run(subject, options.get("device"))] if is_run(subject) else []
    if not runs and data is OWN_DATA:
        raise DataError(f"{name_of(subject)} is not a run; to score it as images, give real ones as data (--data)")
    reading, labels = data_for(runs, data, options.pop("labels", None), options.get("progress", False))
    evaluator = Evaluator(reading, metric, labels=labels, **options)
    return evaluator.score(runs[0]) if runs else evaluator.score_images(subject)
