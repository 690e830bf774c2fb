"""A rough judge of MNIST samples, by their nearest neighbours among the demo digits."""

import numpy as np
import torch

from fastgman import load_images
from fastgman.data.sources import DIGITS


def assert_looks_like_digits(samples):
    """Samples lie nearly as close to real digits as real ones do to each other, and cover all ten classes."""
    real, labels = load_images(None).flatten(1).float(), torch.from_numpy(np.load(DIGITS)["labels"])
    distances, nearest = torch.cdist(samples.flatten(1).float(), real).min(1)
    between_real = torch.cdist(real[::10], real).kthvalue(2, dim=1).values
    assert distances.mean() < 1.3 * between_real.mean()
    assert labels[nearest].bincount(minlength=10).min() > 0.02 * len(samples)
