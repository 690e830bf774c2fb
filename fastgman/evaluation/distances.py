"""Measures between two sets of vectors. Each works a block at a time, so memory grows with the sets, not the pairs."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

_VALUES_AT_ONCE = 2**22
_QUERIES_AT_ONCE, _POINTS_AT_ONCE = 1024, 4096
_NEIGHBOURS = 3  # the k of Kynkäänniemi et al. (2019)
_THUMBNAIL_SIDE = 16
_COPY = 0.5  # A copy is nearer to a training image than this share of that image's distance to any other.


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Between Gaussians fitted to two sets of features [n, D]. It is finite when a covariance is singular."""
    (first_mean, a), (second_mean, b) = _mean_and_root(first), _mean_and_root(second)
    # With covariances A = aaᵀ and B = bbᵀ, tr √(AB) is the sum of the singular values of aᵀb.
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a.T @ b).sum()
    return max(float((first_mean - second_mean).square().sum() + spread), 0.0)


def _mean_and_root(features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean [D], and a matrix [D, at most D] whose product with its transpose is the covariance, in float64."""
    count, width = features.shape
    blocks = features.split(max(_VALUES_AT_ONCE // width, 1))
    mean = torch.stack([block.double().sum(0) for block in blocks]).sum(0) / count
    if count <= width:
        return mean, (features.double() - mean).T / (count - 1) ** 0.5
    covariance = mean.new_zeros(width, width)
    for block in blocks:
        centred = block.double() - mean
        covariance.addmm_(centred.T, centred, alpha=1 / (count - 1))
    values, vectors = torch.linalg.eigh(covariance)
    return mean, vectors * values.clamp_min(0).sqrt()


def _squared_distances(queries: Tensor, points: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """The float32 matrix [queries, points] in blocks, each with its rows and its columns."""
    for first_point in range(0, len(points), _POINTS_AT_ONCE):
        columns = slice(first_point, first_point + _POINTS_AT_ONCE)
        y = points[columns].float()
        y_squares = y.square().sum(1)
        for first_query in range(0, len(queries), _QUERIES_AT_ONCE):
            rows = slice(first_query, first_query + _QUERIES_AT_ONCE)
            x = queries[rows].float()
            yield rows, columns, (x @ y.T).mul_(-2).add_(y_squares).add_(x.square().sum(1, keepdim=True))


def squared_radii(features: Tensor) -> Tensor:
    """[n, D] -> [n]: each point's squared distance to its third nearest neighbour, or to the last of fewer."""
    kept = min(_NEIGHBOURS + 1, len(features))  # The nearest is the point itself.
    nearest = features.new_full((len(features), kept), torch.inf)
    for rows, _, block in _squared_distances(features, features):
        candidates = block.topk(min(kept, block.shape[1]), largest=False).values
        nearest[rows] = torch.cat([nearest[rows], candidates], 1).topk(kept, largest=False).values
    return nearest[:, -1]


def precision_and_recall(real: Tensor, real_radii: Tensor, fake: Tensor) -> dict[str, float]:
    """The share of the fakes that lie in the ball around some real point, and the other way round."""
    fake_radii = squared_radii(fake)
    precise, recalled = (each.new_zeros(len(each), dtype=torch.bool) for each in (fake, real))
    for rows, columns, block in _squared_distances(fake, real):
        precise[rows] |= (block - real_radii[columns]).amin(1) <= 0
        recalled[columns] |= (block - fake_radii[rows, None]).amin(0) <= 0
    return {"precision": int(precise.sum()) / len(fake), "recall": int(recalled.sum()) / len(real)}


def thumbnails(images: Tensor) -> Tensor:
    """uint8 [n, C, H, W] -> int8 [n, C·16·16]. Their products are exact in float32, so duplicates are 0 apart."""
    small = images.new_empty((len(images), images.shape[1] * _THUMBNAIL_SIDE**2), dtype=torch.int8)
    at_once = max(_VALUES_AT_ONCE // images[0].numel(), 1)
    for source, target in zip(images.split(at_once), small.split(at_once), strict=True):
        target.copy_(adaptive_avg_pool2d(source.float(), _THUMBNAIL_SIDE).flatten(1).round_().sub_(128))
    return small


def mirrored(small: Tensor) -> Tensor:
    return small.unflatten(1, (-1, _THUMBNAIL_SIDE)).flip(2).flatten(1)


def are_copies(samples: Tensor, training: Tensor) -> Tensor:
    """Thumbnails [m, D] and [n, D] -> bool [m].

    Each sample is measured against the spacing at its own nearest training image. A blur lies near the plainest
    training images, but those also lie near each other, so it does not pass for a copy.
    """
    distances, nearest = _nearest(samples, training)
    originals, original_of = nearest.unique(return_inverse=True)
    spacing, _ = _nearest(training[originals], training, distinct=True)
    return distances <= _COPY**2 * spacing.nan_to_num(posinf=0)[original_of]


def _nearest(queries: Tensor, points: Tensor, distinct: bool = False) -> tuple[Tensor, Tensor]:
    """For each query, the least squared distance to a point, and that point. `distinct` passes over equal ones."""
    least = queries.new_full((len(queries),), torch.inf, dtype=torch.float32)
    places = queries.new_zeros(len(queries), dtype=torch.int64)
    for rows, columns, block in _squared_distances(queries, points):
        values, indices = (block.masked_fill_(block <= 0, torch.inf) if distinct else block).min(1)
        places[rows] = torch.where(values < least[rows], indices + columns.start, places[rows])
        least[rows] = torch.minimum(values, least[rows])
    return least, places
