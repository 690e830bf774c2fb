"""The standard Inception network, score and KID, from torch-fidelity."""

from importlib import import_module
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from ..data.images import as_rgb
from ..errors import RunError, SettingError

_SPLITS, _KID_SUBSET = 10, 1000


def _fidelity(module: str) -> Any:
    try:
        return import_module(f"torch_fidelity.{module}")
    except ImportError as error:
        raise SettingError(
            "FID, the Inception score and KID need torch-fidelity; install fastgman's extra 'fid'"
        ) from error


class Inception(nn.Module):
    """uint8 [B, C, H, W] -> features [B, 2048] and logits [B, 1008]."""

    def __init__(self, weights: str | PathLike[str] | None) -> None:
        super().__init__()
        extractor = _fidelity("feature_extractor_inceptionv3")
        try:
            if weights is not None:
                torch.load(weights, weights_only=True)  # torch-fidelity would run any code that the file held
            self.network = extractor.FeatureExtractorInceptionV3(
                "inception-v3-compat", ["2048", "logits_unbiased"], weights
            )
        except Exception as error:  # urllib, pickle and torch each have their own
            problem = "cannot be downloaded" if weights is None else f"in {weights} cannot be read"
            raise RunError(
                f"the Inception weights {problem} ({str(error).strip().partition(chr(10))[0]}). Fetch "
                f"{extractor.URL_INCEPTION_V3} and give its path as inception_weights (--inception-weights)"
            ) from error

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.network(as_rgb(images.cpu()).to(images.device))


def inception_scores(real_features: Tensor, features: Tensor, logits: Tensor) -> dict[str, float]:
    """The usual 10 splits and subsets of 1,000, or as many as a smaller set allows."""
    score = _fidelity("metric_isc").isc_features_to_metric(logits, min(_SPLITS, len(logits)))
    subset = min(_KID_SUBSET, len(real_features), len(features))
    kid = _fidelity("metric_kid").kid_features_to_metric(features, real_features, kid_subset_size=subset, verbose=False)
    return {
        "inception_score": score["inception_score_mean"],
        "inception_score_deviation": score["inception_score_std"],
        "kid": kid["kernel_inception_distance_mean"],
        "kid_deviation": kid["kernel_inception_distance_std"],
    }
