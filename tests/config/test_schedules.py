import copy
import json
import math
import pickle
from dataclasses import asdict

import pytest
import torch
from torch import nn

from fastgman import Config, SettingError, Trainer
from fastgman.models.state import initial_state
from tests.support.backends import after_one_step
from tests.support.common import assert_equal_states, small_spec, small_trainer, state_of

backends = pytest.mark.parametrize("backend", ["auto", "reference"])


def linear(weight):
    layer = nn.Linear(1, 1)
    layer.weight.data.fill_(weight), layer.bias.data.zero_()
    return layer


@backends
@pytest.mark.parametrize(("discriminator_lr", "share"), [("auto", 1 / 3), (None, 1)])
def test_a_schedule_of_the_rate_equals_torchs(backend, discriminator_lr, share):
    """One Wasserstein critic on reals of 1, and a generator that is its bias, trained here by torch.optim alone."""
    settings = {"objective": "wasserstein", "batch_size": 2, "latent_dim": 1, "discriminator_lr": discriminator_lr}
    config = Config(schedule={"lr": [(0, 0.1), (4, 0.02)]}, **settings)
    trainer = Trainer(torch.ones(4, 1), config, generator=linear(0), discriminators=[linear(1)], backend=backend)
    bias, weight = torch.zeros((), requires_grad=True), torch.ones((), requires_grad=True)
    adam = torch.optim.Adam(
        [{"params": [bias], "lr": 0.1}, {"params": [weight], "lr": 0.1 * share}], betas=config.betas
    )
    scheduler = torch.optim.lr_scheduler.LinearLR(adam, 1, 0.2, total_iters=4)
    for _ in range(7):
        trainer.step(latents=torch.zeros(2, 1))
        bias.grad, weight.grad = -weight.detach(), bias.detach() - 1
        adam.step(), scheduler.step()
        state = state_of(trainer)
        assert state["generator.bias"].item() == pytest.approx(bias.item(), rel=1e-5)
        assert state["discriminators.0.weight"].item() == pytest.approx(weight.item(), rel=1e-5)


@backends
def test_lam_and_the_penalty_follow_their_lines_and_are_flat_outside(backend):
    schedule = {"lam": [(1, -2), (3, 4)], "penalty_weight": [(0, 0), (2, 2)]}
    config = Config(schedule=schedule, penalty="r1", batch_size=2, latent_dim=1, lr=1e-12)
    critics = [linear(2), linear(1)]
    trainer = Trainer(torch.ones(4, 1), config, generator=linear(0), discriminators=critics, backend=backend)
    stats = [trainer.step() for _ in range(5)]
    assert [each.lam.item() for each in stats] == [-2, -2, 1, 4, 4]
    assert [each.penalties[0].item() for each in stats] == pytest.approx([0, 2, 4, 4, 4])  # weight / 2 · 2²
    assert stats[0].weights.argmax() == stats[0].losses.argmin()


def test_a_run_resumes_bit_for_bit_in_mid_slope(tmp_path):
    settings = {"schedule": {"lr": [(0, 3e-3), (9, 0)], "lam": [(1, 0), (7, 4)]}, "critic_steps": 2}
    small_trainer(tmp_path, **settings).fit(3)
    assert_equal_states(
        state_of(small_trainer(tmp_path, **settings).fit(6)), state_of(small_trainer(**settings).fit(6))
    )


@pytest.mark.parametrize("backend", ["engine", "reference"])
def test_lam_starts_at_lam_init_and_learns_at_lam_lr_but_not_with_one_discriminator(backend):
    def after_a_step(**settings):
        spec = small_spec(lam_init=2.0, lam_lr=0.25, lam_reward=10, **settings)
        return nn.functional.softplus(after_one_step(backend, spec, initial_state(spec)).state()["raw_lam"]).item()

    assert after_a_step() == pytest.approx(math.log1p(math.expm1(2) * math.exp(0.25)))  # Λ has risen by its rate
    assert after_a_step(discriminators=1) == pytest.approx(2.0)


def test_a_config_with_a_schedule_is_still_a_frozen_value():
    config = Config(schedule={"lam": [[0, 0], [1e4, 4]], "lr": [(5, 1e-3)]})
    assert config.schedule["lam"] == ((0, 0), (10_000, 4))
    copies = pickle.loads(pickle.dumps(config)), copy.deepcopy(config), Config(**json.loads(json.dumps(asdict(config))))
    assert {config} == set(copies)
    assert Config(schedule={}) == Config()
    with pytest.raises(TypeError, match="cannot change"):
        config.schedule["lr"] = ()


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"lamb": [(0, 1)]}, "did you mean 'lam'"),
        ({"lr": 0.1}, r"list of \(step, value\) pairs"),
        ({"lr": []}, r"list of \(step, value\) pairs"),
        ({"lr": [(0, -1)]}, r"a value in schedule\['lr'\] must be a number ≥ 0"),
        ({"lr": [(0.5, 1)]}, "a step in .* an integer"),
        ({"lam": [(5, 1), (5, 2)]}, "must rise, and 5 follows 5"),
    ],
)
def test_a_bad_schedule_is_refused(schedule, message):
    with pytest.raises(SettingError, match=message):
        Config(schedule=schedule)
