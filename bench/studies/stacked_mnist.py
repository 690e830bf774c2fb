"""Stacked MNIST (Metz et al., 2017): three digits as the channels of one image, which makes 1,000 modes."""

import torch
from torch import Tensor

from fastgman import Run
from fastgman.evaluation.classifier import classifier_for
from fastgman.evaluation.quality import frechet_distance

MODES, _AT_ONCE = 1000, 250


def stacked(digits: Tensor) -> Tensor:
    """[n, 1, H, W] -> [n, 3, H, W]."""
    source = torch.Generator().manual_seed(0)
    return torch.cat([digits[torch.randperm(len(digits), generator=source)] for _ in range(3)], 1)


class ModeCounter:
    """A scorer for `sweep`. Noise also lands on every mode, so it gives the digits' distance too."""

    def __init__(self, digits: Tensor, labels: Tensor, count: int) -> None:
        self._classifier, self._count = classifier_for(digits, labels), count
        self._real_features, _ = self._read(stacked(digits)[:count])
        shares = labels.bincount().double() / len(labels)
        self._real_shares = torch.cartesian_prod(shares, shares, shares).prod(1)

    def identity(self, run: Run) -> str:
        return f"modes-{self._count}"

    def score(self, run: Run) -> dict[str, float]:
        return self.score_images(run.sample(self._count, seed=0))

    def score_images(self, images: Tensor) -> dict[str, float]:
        features, digits = self._read(images)
        shares = (digits @ torch.tensor([100, 10, 1])).bincount(minlength=MODES).double() / len(images)
        return {
            "classifier_distance": frechet_distance(self._real_features, features),
            "modes": int(shares.count_nonzero()),
            "kl": float(torch.xlogy(shares, shares / self._real_shares).sum()),
        }

    def _read(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each digit's features [3n, F], and each image's digits [n, 3]."""
        outputs = [self._classifier(part.flatten(0, 1)[:, None]) for part in images.split(_AT_ONCE)]
        features, logits = map(torch.cat, zip(*outputs, strict=True))
        return features, logits.argmax(1).view(-1, 3)
