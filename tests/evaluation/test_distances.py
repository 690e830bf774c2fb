import math

import pytest
import torch

from fastgman.evaluation import distances
from fastgman.evaluation.distances import are_copies, frechet_distance, precision_and_recall, squared_radii, thumbnails
from tests.support.common import noise_images, seeded


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    for name, size in (("_VALUES_AT_ONCE", 300), ("_QUERIES_AT_ONCE", 17), ("_POINTS_AT_ONCE", 33)):
        monkeypatch.setattr(distances, name, size)


def with_moments(mean, root):
    """Points whose sample mean and covariance are exactly `mean` and root·rootᵀ."""
    x = torch.randn(500, len(mean), dtype=torch.float64, generator=seeded())
    x -= x.mean(0)
    white = x @ torch.linalg.inv(torch.linalg.cholesky(x.T @ x / 499)).T
    return white @ torch.tensor(root, dtype=torch.float64).T + torch.tensor(mean)


def test_the_frechet_distance_equals_the_closed_form():
    assert frechet_distance(with_moments([0], [[1]]), with_moments([3], [[5]])) == pytest.approx(3**2 + 4**2)
    # A = diag(1, 4) and B = [[1, 1], [1, 2]] do not commute. For 2×2, tr √(AB) = √(tr AB + 2·√(det AB)).
    wanted = 5 + 5 + 3 - 2 * math.sqrt(9 + 2 * 2)
    assert frechet_distance(
        with_moments([0, 0], [[1, 0], [0, 2]]), with_moments([1, 2], [[1, 0], [1, 1]])
    ) == pytest.approx(wanted)


def test_fewer_points_than_features_give_the_same_distance():
    first, second = torch.randn(2, 6, 4, generator=seeded())
    padded = [torch.nn.functional.pad(each, (0, 20)) for each in (first, second)]
    assert frechet_distance(*padded) == pytest.approx(frechet_distance(first, second))


def test_precision_and_recall_equal_torch_fidelitys():
    theirs = pytest.importorskip("torch_fidelity.metric_prc").calculate_precision_recall_full
    real, fake = torch.randn(100, 5, generator=seeded()), 0.6 * torch.randn(70, 5, generator=seeded(1)) + 0.7
    ours = precision_and_recall(real, squared_radii(real), fake)
    assert (ours["precision"], ours["recall"]) == pytest.approx(theirs(fake, real))
    assert 0 < ours["recall"] < ours["precision"] < 1


def test_near_copies_are_found_among_duplicated_training_images():
    training, fresh = noise_images(50, 4), noise_images(10, 4, seed=1)
    samples = torch.cat([training[30:] // 4 * 4, fresh, torch.full_like(fresh, 128)])
    found = are_copies(thumbnails(samples), thumbnails(training.repeat(2, 1, 1, 1)))
    assert found.tolist() == [True] * 20 + [False] * 20
    assert are_copies(thumbnails(training[:2]), thumbnails(training[[0, 0]])).tolist() == [True, False]
