"""What a run's discriminators do: whether they differ, and which of them drives the generator."""

import json
import warnings
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..config.rules import integer
from ..data.labels import GivenLabels
from ..errors import DataError, DivergenceError, SettingError
from ..models.state import RAW_LAM
from ..runs.charts import Bars, Heatmap, draw
from ..runs.run import Run
from ..utils.devices import deterministic_mode, seeded
from ..utils.files import Output
from ..utils.tables import aligned
from .judging import COUNT, Draws, Shown, discriminators_of, game_of, judged, logits_of
from .subjects import OWN_DATA, Data, RunLike, as_run, data_for, labels_for


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """What `diagnose` found, as NumPy arrays. It prints as a table. A figure that is undefined is NaN."""

    correlations: np.ndarray
    """[N, N]: Pearson's correlation between two discriminators' logits, over the fakes."""
    cosines: np.ndarray
    """[N, N]: the cosine between the gradients of two discriminators' logits by a fake, as a mean over the fakes."""
    gradient_norms: np.ndarray
    """[N]: the mean length of that gradient."""
    fake_logits: np.ndarray
    """[N]: each discriminator's mean logit on the fakes."""
    real_logits: np.ndarray | None
    """[N]: the same on real samples. It is None without the run's data."""
    shares: np.ndarray | None
    """[N]: each discriminator's part of ∂F/∂fakes, projected on the whole. They sum to 1. None without the data."""

    def __str__(self) -> str:
        count = len(self.cosines)
        others = ~np.eye(count, dtype=bool)
        columns = {"real logit": self.real_logits, "fake logit": self.fake_logits, "gradient": self.gradient_norms}
        if count > 1:
            columns["correlation"] = self.correlations[others].reshape(count, -1).mean(1)
            columns["cosine"] = self.cosines[others].reshape(count, -1).mean(1)
        known = {name: values for name, values in (columns | {"share": self.shares}).items() if values is not None}
        rows = [[str(index), *(f"{values[index]:.3f}" for values in known.values())] for index in range(count)]
        lines = [aligned([["discriminator", *known], *rows]), ""]
        if count > 1:
            lines.append("A correlation or a cosine is the mean with the other discriminators; 1 means alike.")
        if self.shares is None:
            lines.append("To see which discriminator drives the generator, give the run's data.")
        elif np.isfinite(self.shares).all():
            leader = self.shares.argmax()
            share = f"{self.shares[leader]:.0%} of the generator's gradient"
            lines.append(f"Discriminator {leader} gives the most, {share}; an even share is {1 / count:.0%}.")
        else:
            lines.append("No gradient reaches the generator.")
        return "\n".join(lines)

    def as_json(self) -> str:
        """Every field, with null for NaN."""
        arrays = asdict(self).items()
        return json.dumps({name: None if a is None else np.ma.masked_invalid(a).tolist() for name, a in arrays})

    def plot(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write a .png. A file that is not an earlier such plot is refused, unless `overwrite` is set."""
        output, label = plot_output(path, overwrite), "discriminator"
        panels: list[Heatmap | Bars] = [
            Heatmap(self.correlations, "Correlation of the logits", label),
            Heatmap(self.cosines, "Cosine between the gradients", label),
            Bars(self.gradient_norms, "Length of the logit's gradient", label),
        ]
        if self.shares is not None:
            panels.append(Bars(self.shares, "Share of the generator's gradient", label))
        output.write(draw(panels, columns=2))


def plot_output(path: str | PathLike[str], overwrite: bool) -> Output:
    if Path(path).suffix.lower() != ".png":
        raise SettingError(f"the plot's file must be .png; got {str(path)!r}")
    return Output(Path(path).expanduser(), "diagnosis", overwrite)


def diagnose(
    run: RunLike,
    data: Data = OWN_DATA,
    *,
    count: int = COUNT,
    seed: int = 0,
    labels: GivenLabels | None = None,
    device: str | torch.device | None = None,
) -> Diagnosis:
    """Show all of a run's discriminators the same `count` fakes, and compare their logits and their gradients.

    Args:
        run: a folder, a checkpoint, a `Run` or a `Trainer`.
        data: real samples, on which the generator's loss depends; by default the run's own, if they can be found.
        labels: a class for each real sample, if the run is conditional and the data do not bring their own.
    """
    run = as_run(run, device)
    count = integer(2).check("count", count)  # for a correlation
    try:
        reading, labels = data_for([run], data, labels)
        labels = labels_for(reading, labels) if run.classes else None
    except DataError as error:
        if data is not OWN_DATA:
            raise
        warnings.warn(f"the shares and the real logits are left out: {error}", stacklevel=2)
        reading = None
    draws = Draws(reading, labels, count, seed)
    with deterministic_mode(run.device):
        fake, products = _logits_and_products(run, draws.fakes(run), draws.seed)
        real = None if reading is None else logits_of(run, draws.real(run), draws.seed)
        if not (fake.isfinite().all() and products.isfinite().all()):
            raise DivergenceError("a run's networks, in evaluation mode", run.steps)
        shares = None if real is None else _shares(run, real, fake, products).numpy()
    norms = products.diagonal(dim1=1, dim2=2).sqrt()
    return Diagnosis(
        correlations=torch.atleast_2d(fake.corrcoef()).numpy(),
        cosines=(products / (norms[:, :, None] * norms[:, None, :])).nanmean(0).numpy(),
        gradient_norms=norms.mean(0).numpy(),
        fake_logits=fake.mean(1).numpy(),
        real_logits=None if real is None else real.mean(1).numpy(),
        shares=shares,
    )


def _logits_and_products(run: Run, fakes: Shown, seed: int) -> tuple[Tensor, Tensor]:
    """float64 logits [N, n], and for each fake the inner products [n, N, N] of the logits' gradients by it."""
    networks = discriminators_of(run)
    for weight in (weight for network in networks for weight in network.parameters()):
        weight.requires_grad_(False)  # A traced module has no requires_grad_ of its own.
    all_logits, products = [], []
    with seeded(seed, run.device):
        for samples, *labels in fakes.batches(run, "discriminators"):
            logits, gradients = [], []
            for network in networks:
                leaf = samples.detach().requires_grad_()
                logit = judged(network, leaf, *labels)
                logit.sum().backward()  # Unlike autograd.grad, this works through every kind of checkpointing.
                logits.append(logit.detach())
                gradients.append(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)
            stacked = torch.stack(gradients, 1).reshape(len(samples), len(networks), -1)
            products.append((stacked @ stacked.mT).cpu())
            all_logits.append(torch.stack(logits).cpu())
    count = len(fakes.samples)
    return torch.cat(all_logits, 1)[:, :count].double(), torch.cat(products)[:count].double()


def _shares(run: Run, real: Tensor, fake: Tensor, products: Tensor) -> Tensor:
    """With g_i as discriminator i's part of g = ∂F/∂fakes, the shares ⟨g_i, g⟩ / ⟨g, g⟩ [N]."""
    real = real[:, torch.arange(fake.shape[1], device=real.device) % real.shape[1]]  # An objective may pair the two.
    game, fake = game_of(run, fake), fake.detach().requires_grad_()
    outcome = game.outcome(real, fake, game.values(real, fake), run.state[RAW_LAM].double())
    (d_logits,) = torch.autograd.grad(outcome.aggregate, fake)
    along = torch.einsum("ib,jb,bij->i", d_logits, d_logits, products)
    return along / along.sum()
