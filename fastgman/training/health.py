"""Noticing that a run has diverged or collapsed, or that its generator has stopped learning."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

import torch
from torch import Tensor

from ..config.settings import Config
from ..data.samples import Samples
from ..errors import DivergenceError, RunError
from ..method.stats import Stats
from ..models.state import ADAM_MEAN, ADAM_SQUARE, DISCRIMINATORS, State
from ..runs.run import Run

_LEAST_SIGNAL = 1e-3  # about 0.5 in an even game
_PATIENCE = 200  # steps

_LEAST_SPREAD = 0.1  # of samples, as a share of the data's
_FIRST_LOOK, _BETWEEN_LOOKS = 500, 250  # steps. A new generator's samples are all alike too.
_SAMPLES, _CLASSES = 64, 4  # in one look


def check_stats(first_step: int, stats: Stats) -> None:
    """Raise for the first of these consecutive steps that is not finite, naming the network that went first."""
    finite = Stats(*(steps.isfinite() for steps in stats))
    critics = finite.values & finite.losses & finite.penalties
    if (good := critics.all(1) & finite.fake_mean & finite.aggregate & finite.lam & finite.signal).all():
        return
    first = int(good.byte().argmin())
    if not finite.fake_mean[first]:
        what = "the generator's samples"
    elif failed := (~critics[first]).nonzero().flatten().tolist():
        what = f"the value of discriminator{'s' * (len(failed) > 1)} {', '.join(map(str, failed))}"
    else:
        what = "the generator's loss"
    raise DivergenceError(what, first_step + first)


def check_state(state: State, step: int) -> None:
    for name, tensor in state.items():
        # A user's other buffers may hold an infinity on purpose, as an attention mask does.
        watched = (
            ADAM_MEAN + name in state or name.startswith(ADAM_SQUARE) or name.endswith(("running_mean", "running_var"))
        )
        if watched and not tensor.isfinite().all():
            _, is_critic, rest = name.partition(DISCRIMINATORS)
            network = f"discriminator {rest.partition('.')[0]}" if is_critic else "the generator"
            raise DivergenceError(f"the state of {network} ({name})", step)


class SaturationWatch:
    """Warns once when the generator has had next to no gradient for a long stretch."""

    def __init__(self) -> None:
        self._stretch, self._warned = 0, False

    def see(self, first_step: int, stats: Stats) -> None:
        for step, signal in enumerate(stats.signal.tolist(), first_step):
            self._stretch = self._stretch + 1 if signal < _LEAST_SIGNAL else 0
            if self._stretch >= _PATIENCE and not self._warned:
                self._warned = True
                warnings.warn(
                    f"the discriminators have been saturated since step {step - _PATIENCE + 1:,}, so the generator "
                    "gets no gradient. Try objective='nonsaturating' with epsilon=0, a lower discriminator_lr, "
                    "penalty='r1+r2', or dropout.",
                    RuntimeWarning,
                    stacklevel=2,
                )


class CollapseWatch:
    """Warns once when the samples differ far less than the data do. With classes, that is measured within each."""

    def __init__(self, data: Samples) -> None:
        self._data, self._next_look = data, float(_FIRST_LOOK)

    def see(self, run: Run) -> None:
        if run.steps < self._next_look:
            return
        self._next_look = run.steps + _BETWEEN_LOOKS
        fake, real = self.spreads(run)
        if fake < _LEAST_SPREAD * real:
            self._next_look = inf
            warnings.warn(
                f"the generator has collapsed: at step {run.steps:,} its samples{' of a class' * bool(run.classes)} "
                f"are all alike, with {fake / real:.0%} of the data's spread. Try a lower lr, penalty='r1+r2', "
                "more discriminators, or augment='translation' if the set is small.",
                RuntimeWarning,
                stacklevel=2,
            )

    def spreads(self, run: Run) -> tuple[float, float]:
        """Of the samples and of the data."""
        host, labels = self._data.host, self._data.labels
        if labels is None:
            groups = {None: torch.arange(len(host), device="cpu")}
        else:
            largest = labels.indices.bincount().argsort(descending=True, stable=True)[:_CLASSES].tolist()
            groups = {run.classes[label]: (labels.indices == label).nonzero()[:, 0] for label in largest}
        fake, real, count = 0.0, 0.0, _SAMPLES // len(groups)
        for label, members in groups.items():
            fake += _spread(run.sample(count, seed=0, label=label))
            real += _spread(host[members[:: max(1, len(members) // count)][:count]])
        return fake, real


def _spread(samples: Tensor) -> float:
    """The deviation of each pixel over the samples, as a mean over the pixels."""
    return float(samples.float().std(0, correction=0).mean())


@contextmanager
def explaining_exhaustion(config: Config) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        settings = ", ".join(f"{name} ({getattr(config, name)})" for name in ("width", "discriminators"))
        raise RunError(
            f"out of memory; lower batch_size ({config.batch_size}), or else {settings} or image_size"
        ) from error
