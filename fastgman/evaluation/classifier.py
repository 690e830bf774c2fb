"""A small classifier of the user's own labelled images, trained on the spot and cached."""

import warnings
from collections.abc import Sequence
from contextlib import suppress

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from ..errors import RunError
from ..method.formulas import as_network_input
from ..utils.cache import cache_folder
from ..utils.devices import CPU, deterministic_mode, seeded
from ..utils.digests import digest_of
from ..utils.files import replacing

_RECIPE = 1  # part of the cache's key: raise it with any change here
_SIDE, _FEATURES = 32, 64
_STEPS, _BATCH, _LR = 600, 128, 3e-3
_HELD_OUT_SHARE, _MOST_HELD_OUT = 10, 2000
_COVERED = 0.2  # A class is covered when it has this much of its share among the real images.
_LEAST_SKILL = 0.1  # of the way from always naming the commonest class to being always right


class Classifier(nn.Module):
    """uint8 [B, C, H, W] -> features [B, 64] and logits [B, classes]."""

    accuracy: Tensor  # on images that it was not trained on

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.AdaptiveAvgPool2d(_SIDE),
            *(nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU()),
            *(nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
            *(nn.Conv2d(32, 64, 4, 2, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(64 * 4 * 4, _FEATURES), nn.ReLU()),
        )
        self.head = nn.Linear(_FEATURES, classes)
        self.register_buffer("accuracy", torch.zeros(()))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.body(as_network_input(images))
        return features, self.head(features)


def classifier_for(images: Tensor, labels: Tensor) -> Classifier:
    """It trains on the CPU from a fixed seed, so that scores do not depend on the device."""
    key = digest_of(images, labels, torch.tensor([_RECIPE, *images.shape]))[:32]
    path = cache_folder() / "classifiers" / f"{key}.safetensors"
    with deterministic_mode(CPU), seeded(0, CPU):
        classifier = Classifier(images.shape[1], int(labels.max()) + 1)
        try:
            classifier.load_state_dict(load_file(path))
        except (OSError, SafetensorError):
            _train(classifier, images, labels)
            with suppress(RunError), replacing(path) as file:  # without a cache it is only slower
                file.write(save(classifier.state_dict()))
    chance = labels.bincount().max() / len(labels)
    if classifier.accuracy < chance + (1 - chance) * _LEAST_SKILL:
        guess = f"the classifier is right on {classifier.accuracy:.0%} of new images, about as often as a guess"
        warnings.warn(f"{guess}, so its scores mean little; use 'inception' or 'timm:NAME'", stacklevel=2)
    return classifier.requires_grad_(False)


def _train(classifier: Classifier, images: Tensor, labels: Tensor) -> None:
    order = torch.randperm(len(images))
    count = min(max(len(images) // _HELD_OUT_SHARE, 1), _MOST_HELD_OUT)
    held_out, training = order[:count], order[count:]
    adam = torch.optim.Adam(classifier.parameters(), _LR)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, _STEPS)
    for _ in range(_STEPS):
        batch = training[torch.randint(len(training), (min(_BATCH, len(training)),))]
        adam.zero_grad()
        nn.functional.cross_entropy(classifier(images[batch])[1], labels[batch]).backward()
        adam.step()
        schedule.step()
    with torch.no_grad():
        guesses = torch.cat([classifier(images[batch])[1].argmax(1) for batch in held_out.split(_BATCH)])
        classifier.accuracy.copy_((guesses == labels[held_out]).float().mean())


def class_scores(classifier: nn.Module, logits: Tensor, real_labels: Tensor) -> dict[str, float]:
    """How sure the classifier is of some samples, from its logits [n, classes], and how they spread over classes."""
    chances = logits.double().softmax(1)
    divergences = (torch.xlogy(chances, chances) - torch.xlogy(chances, chances.mean(0))).sum(1)
    shares = logits.argmax(1).bincount(minlength=logits.shape[1]) / len(logits)
    real_shares = real_labels.bincount() / len(real_labels)
    return {
        "classifier_score": float(divergences.mean().exp()),
        "classes_covered": int((shares >= _COVERED * real_shares).sum()),
        "classes": len(shares),
        "least_class_share": float(shares.min()),
        "classifier_accuracy": float(classifier.get_buffer("accuracy")),
    }


def label_agreement(logits: Tensor, classes: Sequence[str], asked: Sequence[str]) -> dict[str, float]:
    """How often the classifier names the class that was asked for, among the classes that it knows by that name."""
    known, guesses = set(classes), logits.argmax(1).tolist()
    agreed = [classes[guess] == name for guess, name in zip(guesses, asked, strict=True) if name in known]
    if not agreed:
        warnings.warn("the run and the data name no class alike, so there is no label_agreement", stacklevel=3)
        return {}
    return {"label_agreement": sum(agreed) / len(agreed)}
