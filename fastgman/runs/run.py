"""A run at one step: its networks as plain modules, and samples."""

from collections.abc import Iterator
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..config.rules import FLAG
from ..config.settings import Config
from ..data.images import Reading
from ..data.labels import Labels
from ..errors import RunError
from ..models.networks import Networks, copy_of
from ..models.spec import Absent, RunSpec
from ..models.state import STEP, State, copy_into, tensors_of
from ..utils.devices import CPU, deterministic_mode
from .export import export_generator, export_output
from .inputs import Request
from .rendering import BuiltInRenderer, OwnRenderer, Renderer
from .sample_files import SampleFiles

Latents = Tensor | np.ndarray


class Run:
    """What `fastgman.load` returns. Modules are copies, on the CPU and in evaluation mode."""

    def __init__(
        self, spec: RunSpec, state: State, device: torch.device, data_digest: str, backend: str = "auto"
    ) -> None:
        self.spec, self.state, self.device = spec, state, device
        self.data_digest, self._backend = data_digest, backend
        self.folder: Path | None = None  # that of a loaded run
        self.reading: Reading | None = None  # the data of a trainer's snapshot
        self.labels: Labels | None = None  # the labels of those data, if the run is conditional

    @property
    def config(self) -> Config:
        """The run's settings."""
        return self.spec.config

    @property
    def steps(self) -> int:
        """How many steps it had taken."""
        return int(self.state[STEP])

    @property
    def classes(self) -> list[str]:
        """The names of a conditional run's classes, in the order of the labels. Any other run has none."""
        return list(self.spec.classes)

    def generator(self, ema: bool = True) -> nn.Module:
        """Latents [B, latent_dim], uniform on [-1, 1] -> images [B, C, H, W] in [-1, 1].

        A conditional one also takes labels, which are int64 [B] positions in `classes`. It is the averaged generator,
        unless `ema` is false or the run keeps no average.
        """
        generator = self._network("generator")
        if ema:
            copy_into(tensors_of(generator), self._renderer.tensors())
        return generator

    def discriminators(self) -> list[nn.Module]:
        """Each maps images [B, C, H, W] in [-1, 1], and a conditional run's labels [B], to logits [B]."""
        return list(self._network("discriminators").children())

    def sample(
        self, count: int | None = None, seed: int | None = None, *, label: Any = None, latents: Latents | None = None
    ) -> Tensor:
        """uint8 [count, C, H, W] on the CPU, from `generator()`. Data that are not pixels give float32 [count, ...].

        Args:
            count: how many. It may be left out where `latents` or a list of labels gives it.
            seed: decides whatever is drawn. Without one, torch's global generator does.
            label: for a conditional run, one class by name or number, or a list or tensor with one for each sample.
                By default labels are drawn as often as the training data have them.
            latents: floats [count, latent_dim]. By default they are drawn uniformly from [-1, 1].
        """
        request = Request(self.spec, count, seed, label, latents)
        samples = torch.empty(request.total, *self.spec.shape, dtype=self._renderer.dtype, device="cpu")
        done = 0
        for span, _ in self._renderer.spans(request):
            samples[done : done + len(span)] = span
            done += len(span)
        return samples

    def batches(
        self,
        count: int | None = None,
        seed: int | None = None,
        *,
        label: Any = None,
        latents: Latents | None = None,
        between: int | None = None,
    ) -> Iterator[Tensor]:
        """The samples of `sample`, a batch at a time.

        With `between`, each becomes a walk of that many samples from its latent to the next one's, under its own
        label. Given latents then make one walk fewer than their number.
        """
        return (samples for samples, _ in self._batches(Request(self.spec, count, seed, label, latents, between)))

    def labelled_batches(
        self, count: int | None = None, seed: int | None = None, *, label: Any = None, latents: Latents | None = None
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """The batches of `batches`, each with its labels as int64 positions in `classes`, or None without classes."""
        return self._batches(Request(self.spec, count, seed, label, latents))

    def save_samples(
        self,
        path: str | PathLike[str],
        count: int | None = None,
        seed: int | None = None,
        *,
        label: Any = None,
        latents: Latents | None = None,
        between: int | None = None,
        overwrite: bool = False,
    ) -> list[Path]:
        """Write the samples of `batches`, as `fastgman sample` does, and return the files or the folder.

        `path` is a .png for a grid, a .gif for an animation of walks, a .npy for an array, or a folder for single
        pictures. An existing file that is not an earlier output of this method is refused, unless `overwrite` is set.
        """
        files = SampleFiles(self.spec, path, FLAG.check("overwrite", overwrite))
        request = files.request(count, seed, label, latents, between)
        return files.write(request, (samples for samples, _ in self._batches(request)))

    def export(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write `generator()` as a torch.export program (.pt2) or as ONNX (.onnx). Neither needs fastgman to run.

        An existing file that is not an earlier export is refused, unless `overwrite` is set.
        """
        output = export_output(path, FLAG.check("overwrite", overwrite))
        export_generator(self.generator(), self.spec, output)

    def _batches(self, request: Request) -> Iterator[tuple[Tensor, Tensor | None]]:
        renderer = self._renderer
        for span, labels in renderer.spans(request):
            samples = span.cpu()
            for start in range(0, len(samples), renderer.batch):
                rows = slice(start, start + renderer.batch)
                yield samples[rows], None if labels is None else labels[rows]

    def _network(self, name: str) -> nn.Module:
        """A new copy, as trained."""
        if isinstance(getattr(self.spec, name), Absent):
            raise RunError(f"this run was trained with its own {name}; hand that in again: load(path, {name}=...)")
        with deterministic_mode(CPU):
            network = _plain(self._networks.get_submodule(name))
            copy_into(tensors_of(network), self.state, f"{name}.")
        return network

    @cached_property
    def _networks(self) -> Networks:
        return Networks(self.spec).eval()

    @cached_property
    def _renderer(self) -> Renderer:
        with deterministic_mode(self.device, user_code=self.spec.generator is not None), torch.no_grad():
            if self.spec.generator is None:
                return BuiltInRenderer(self.spec, self.state, self.device, self._backend)
            return OwnRenderer(self.spec, self._network("generator"), self.state, self.device)


def _plain(module: nn.Module) -> nn.Module:
    """On the CPU and in torch's usual memory layout, whichever layout training chose."""
    copy = copy_of(module).cpu()
    for weight in copy.parameters():
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    return copy
