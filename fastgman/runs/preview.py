"""The picture in a run's folder: samples from fixed latents, with real images beside them."""

import torch
from PIL import Image
from torch import Tensor

from ..data.samples import Samples, is_image_shape
from .pictures import captioned, class_captions, grid, scale_for
from .run import Run

_CELLS, _LEAST_CELLS, _GRID_SIDE = 10, 4, 1536  # a side of the grid has fewer cells where it would have more pixels
_MOST_CLASSES = 32


def preview(run: Run, real: Samples) -> Image.Image | None:
    """None unless the samples are images. A conditional run's has a row for each class, or for some spread over all."""
    shape, classes = run.spec.shape, run.classes
    if not (run.spec.pixels and is_image_shape(shape)):
        return None
    rows, columns = (min(max(_GRID_SIDE // side, _LEAST_CELLS), _CELLS) for side in shape[1:])
    real_columns, scale = columns // 2, scale_for(columns, shape)
    title, names = f"samples at step {run.steps:,}", []
    if classes:
        assert real.labels is not None
        shown = min(len(classes), _MOST_CLASSES * rows // _CELLS)
        labels = [index * len(classes) // shown for index in range(shown)]
        repeats = max(1, rows // shown)  # a few classes get several rows each
        fakes = run.sample(seed=0, label=[classes[label] for label in labels for _ in range(repeats * columns)])
        members = [(real.labels.indices == label).nonzero()[:, 0] for label in labels]
        reals = torch.cat([_some(real.host, each, repeats * real_columns) for each in members])
        names = [name for name in class_captions(classes, labels) for _ in range(repeats)]
        if shown < len(classes):
            title += f", of {shown} of the {len(classes):,} classes"
    else:
        fakes = run.sample(rows * columns, seed=0)
        reals = _some(real.host, torch.arange(len(real.host), device="cpu"), rows * real_columns)
    return captioned([grid(fakes, columns, scale), grid(reals, real_columns, scale)], [title, "real"], names)


def _some(images: Tensor, among: Tensor, count: int) -> Tensor:
    """The same `count` each time, spread evenly, since sets are often sorted. Any that are lacking are left white."""
    found = min(count, len(among))
    chosen = images.new_full((count, *images.shape[1:]), 255)
    if found:
        chosen[:found] = images[among[torch.arange(found, device="cpu") * len(among) // found]]
    return chosen
