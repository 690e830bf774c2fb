"""Runs that diverge, saturate or run out of memory."""

import warnings

import pytest
import torch

from fastgman import RunError
from fastgman.utils.run_files import CHECKPOINT
from tests.support.common import (
    small_trainer,
)
from tests.support.runs import after_step, metrics


@pytest.mark.parametrize(
    ("weight", "after", "message"),
    [
        ("generator.conv0.weight", 3, "step 4: NaN or infinity in the generator's samples"),
        ("discriminators.1.conv0.weight", 3, "step 4: NaN or infinity in the value of discriminator 1\\."),
        ("discriminators.2.head.bias", 9, "step 9: NaN or infinity in the state of discriminator 2"),
    ],
)
def test_divergence_names_the_network_and_the_step_and_never_replaces_the_checkpoint(tmp_path, weight, after, message):
    trainer = small_trainer(tmp_path, precision="fp32").fit(2)
    before = (tmp_path / CHECKPOINT).read_bytes()
    after_step(trainer, after, lambda: trainer._backend._tensors()[weight].fill_(torch.nan))
    for attempt in (lambda: trainer.fit(9), trainer.save):
        with pytest.raises(RunError, match=f"{message}.*step 2 is kept"):
            attempt()
    assert (tmp_path / CHECKPOINT).read_bytes() == before
    assert [row["step"] for row in metrics(tmp_path)] == list(range(1, after + 1))


def test_a_start_that_diverged_does_not_block_the_folder(tmp_path):
    with pytest.raises(RunError, match="diverged"):
        small_trainer(tmp_path, objective="kl", lr=1e6).fit(20)
    assert small_trainer(tmp_path).fit(2).steps == len(metrics(tmp_path)) == 2


def test_saturation_is_reported_once_with_advice():
    trainer = small_trainer(lr=1e-9)
    after_step(
        trainer,
        5,
        lambda: [
            t.fill_(-30)
            for name, t in trainer._backend._tensors().items()
            if name.startswith("disc") and "head.bias" in name
        ],
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        trainer.fit(204)
    with pytest.warns(RuntimeWarning, match="saturated since step 6.*nonsaturating") as caught:
        trainer.fit(230)
    assert len(caught) == 1


@pytest.mark.parametrize("settings", [{"batch_size": 10**9}, {"latent_dim": 10**13}])
def test_out_of_memory_says_what_to_lower(settings):
    with pytest.raises(RunError, match=r"out of memory; lower batch_size .* width \(16\)"):
        small_trainer(**settings).step()
