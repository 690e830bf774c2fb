"""The recipes of docs/recipes.md do what the page says of them."""

from types import SimpleNamespace

import pytest
import torch

from fastgman import Trainer
from tests.support.common import assert_near, state_of
from tests.test_docs import EXAMPLES


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The page's names, after two steps of each run."""
    names, fit = {}, Trainer.fit
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "fit", lambda trainer, steps: fit(trainer, 2))
        patch.chdir(tmp_path_factory.mktemp("recipes"))
        exec("\n".join(EXAMPLES["recipes.md"]), names)
        yield SimpleNamespace(**names)


def test_the_generators_loss_is_the_median(page):
    stats = page.median.step()
    assert stats.aggregate == stats.losses.sort().values[2] != stats.losses.mean()


def test_lam_climbs_along_its_line(page):
    assert [page.annealed.step().lam.item() for _ in range(2)] == pytest.approx([0.008, 0.012])


def test_fine_tuning_starts_from_the_saved_weights_at_its_own_rate(page):
    tuned, base = (state_of(trainer)["generator.conv0.weight"] for trainer in (page.tuned, page.base))
    assert page.tuned.steps == 2
    assert 0 < (tuned - base).abs().max() < 3e-3  # Adam moves a weight by about lr a step


def test_spectral_norm_keeps_each_largest_singular_value_near_1(page):
    for member in page.spectral.discriminators():
        norms = [torch.linalg.matrix_norm(layer.weight.flatten(1), 2) for layer in member if hasattr(layer, "weight")]
        assert_near(torch.stack(norms), torch.ones(3), 0.05)


def test_the_projections_differ_and_stay_fixed_while_the_rest_trains(page):
    trained = page.projected.discriminators()
    assert len({member[0].weight.sum().item() for member in trained}) == 8
    for after, before in zip(trained, page.views, strict=True):
        assert torch.equal(after[0].weight, before[0].weight)
        assert not torch.equal(after[1][0].weight, before[1][0].weight)
