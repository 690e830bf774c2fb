"""Showing real and generated samples to a saved run's discriminators, for GMAM and for `diagnose`."""

from collections.abc import Iterator, Sequence
from math import ceil, prod
from typing import NamedTuple

import torch
from torch import Tensor

from ..config.rules import SEED, integer
from ..data.images import Reading
from ..data.labels import GivenLabels, Labels
from ..data.samples import Samples
from ..engine.custom.anchors import restoring
from ..errors import DataError, DivergenceError
from ..method.formulas import as_network_input
from ..method.game import Game
from ..models.state import booster_state, copy_into
from ..runs.run import Run
from ..utils.devices import CPU, deterministic_mode, seeded
from .subjects import labels_for, real_samples

COUNT, _TRIAL_COUNT = 1000, 32
_MOST_AT_ONCE, _VALUES_AT_ONCE = 250, 2**22


class Shown(NamedTuple):
    """Samples as the networks take them, on the CPU."""

    samples: Tensor  # float32 [n, ...]
    labels: Labels | None  # only for a conditional run

    def batches(self, run: Run, network: str) -> Iterator[tuple[Tensor, ...]]:
        """The arguments of the run's "generator" or "discriminators", on its device.

        A user's network may depend on the size of its batch, so it gets the size that it was trained on. Its last
        batch is filled up from the first samples, and the caller drops those rows.
        """
        arguments = [self.samples]
        if run.classes:
            assert self.labels is not None
            arguments.append(positions_in(run.classes, self.labels, "the run"))
        count = len(self.samples)
        if network in run.spec.own_networks:
            at_once = run.config.images_per_step if network == "generator" else run.config.batch_size
            rows = torch.arange(ceil(count / at_once) * at_once, device=CPU) % count
        else:
            at_once = min(max(_VALUES_AT_ONCE // prod(run.spec.shape), 1), _MOST_AT_ONCE)
            rows = torch.arange(count, device=CPU)
        for batch in rows.split(at_once):
            yield tuple(each[batch].to(run.device) for each in arguments)


def positions_in(classes: Sequence[str], labels: Labels, owner: str) -> Tensor:
    """The labels as positions in other classes. They are matched by name, since two sets may number them unalike."""
    position = {name: index for index, name in enumerate(classes)}
    if missing := [name for name in labels.classes if name not in position]:
        raise DataError(f"{owner} has no class {missing[0]!r}; its first classes are {', '.join(classes[:10])}")
    return torch.tensor([position[name] for name in labels.classes], device=CPU)[labels.indices]


class Draws:
    """The same real samples, latents and labels for every run."""

    def __init__(self, data: Reading | None, labels: GivenLabels | None, count: int, seed: int) -> None:
        self.count, self.seed = integer(1).check("count", count), SEED.check("seed", seed)
        self._data, self._given_labels = data, labels
        self._real: dict[tuple[tuple[int, ...], bool], Shown] = {}

    def real(self, run: Run) -> Shown:
        """At most `count`, in the run's shape."""
        assert self._data is not None
        key = run.spec.shape, bool(run.classes)
        if key not in self._real:
            found = real_samples(self._data, run)
            data = Samples(found, labels_for(self._data, self._given_labels) if run.classes else None)
            with seeded(self.seed, CPU):
                chosen = torch.randperm(len(found), device=CPU)[: self.count]
            labels = data.labels and Labels(data.labels.indices[chosen], data.labels.classes)
            self._real[key] = Shown(as_network_input(found[chosen]), labels)
        return self._real[key]

    def fakes(self, run: Run) -> Shown:
        """`count` from the generator as trained, not averaged. A conditional one gets the real samples' labels."""
        generator = run.generator(ema=False).to(run.device)
        with seeded(self.seed, run.device), torch.no_grad():
            latents = 2 * torch.rand(self.count, run.config.latent_dim, dtype=torch.float32, device=CPU) - 1
            labels = self._labels_for(run) if run.classes else None
            made = []
            for arguments in Shown(latents, labels).batches(run, "generator"):
                with restoring(generator):
                    made.append(generator(*arguments).cpu())
        return Shown(torch.cat(made)[: self.count], labels)

    def _labels_for(self, run: Run) -> Labels:
        if self._data is None:
            shares = torch.tensor(run.spec.class_counts, dtype=torch.float64, device=CPU)
            return Labels(shares.multinomial(self.count, replacement=True), tuple(run.classes))
        real = self.real(run).labels
        assert real is not None
        return Labels(real.indices[torch.arange(self.count, device=CPU) % len(real.indices)], real.classes)


def check_finite(run: Run) -> None:
    """Finite weights may still give NaN in evaluation mode, which raises a DivergenceError. It needs no data."""
    with deterministic_mode(run.device):
        logits = logits_of(run, Draws(None, None, _TRIAL_COUNT, 0).fakes(run), 0)
    if not logits.isfinite().all():
        raise DivergenceError("a run's networks, in evaluation mode", run.steps)


def discriminators_of(run: Run) -> list[torch.nn.Module]:
    """On the run's device. The built-in ones are faster with channels last, which a user's module may not survive."""
    networks = [network.to(run.device) for network in run.discriminators()]
    if "discriminators" in run.spec.own_networks:
        return networks
    return [network.to(memory_format=torch.channels_last) for network in networks]


def logits_of(run: Run, shown: Shown, seed: int) -> Tensor:
    """float64 [N, n], without dropout or augmentation. The seed serves own discriminators that always add noise."""
    networks = discriminators_of(run)
    batches = shown.batches(run, "discriminators")
    with seeded(seed, run.device), torch.no_grad():
        logits = [torch.stack([judged(each, *batch) for each in networks]) for batch in batches]
    return torch.cat(logits, 1)[:, : len(shown.samples)].cpu().double()


def judged(discriminator: torch.nn.Module, samples: Tensor, *labels: Tensor) -> Tensor:
    """Logits [B]. The module gets a copy, since a user's may change its input or need the usual layout."""
    return discriminator(samples.clone(memory_format=torch.contiguous_format), *labels).flatten()


def game_of(run: Run, like: Tensor) -> Game:
    """The run's formulas at its last step."""
    game = run.spec.new_game(like, run.steps)
    copy_into(booster_state(game.booster), run.state)
    return game
