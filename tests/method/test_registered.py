"""Users' own aggregates and objectives."""

import json
import random
from dataclasses import asdict, replace

import pytest
import torch
from torch.nn.functional import binary_cross_entropy

from fastgman import Config, SettingError, register_aggregate, register_objective
from fastgman.method.aggregates import AGGREGATES
from fastgman.models.state import initial_state
from tests.support.backends import after_one_step, check_parity, check_replay_safety, stats_of
from tests.support.common import assert_near, assert_same_changes, small_spec, small_trainer


def soft_mean(losses, lam):
    return (torch.softmax(lam * losses, 0) * losses).sum()


def hinge(real, fake):
    return -(1 - real).relu().mean(1) - (1 + fake).relu().mean(1)


@pytest.mark.parametrize(
    ("copy", "built_in"), [({"aggregate": "my mean"}, {}), ({"objective": "my hinge"}, {"objective": "hinge"})]
)
def test_a_registered_copy_trains_as_the_built_in_one(copy, built_in):
    register_aggregate("my mean", soft_mean)
    register_objective("my hinge", value=hinge, loss=lambda real, fake: -fake.mean(1))
    start = got = wanted = initial_state(small_spec(**built_in))
    for _ in range(3):
        got = after_one_step("engine", small_spec(**copy), got).state()
        wanted = after_one_step("engine", small_spec(**built_in), wanted).state()
    assert got["raw_lam"] != start["raw_lam"]
    assert_same_changes(got, wanted, start, 1e-6, floor=1e-11)


def test_new_formulas_equal_the_reference_and_are_safe_to_replay():
    register_aggregate("median", lambda losses, lam: losses.median())
    register_objective("softplus", lambda real, fake: -(real - 1).cosh().log().mean(1) - fake.exp().log1p().mean(1))
    spec = small_spec(aggregate="median", objective="softplus", penalty="r1+r2", update="alternating")
    check_parity(spec)
    check_replay_safety(spec)


def test_an_aggregate_that_ignores_lam_does_not_learn_it_and_its_weights_are_its_gradient():
    register_aggregate("median", lambda losses, lam: 3 * losses.median())
    spec = small_spec(aggregate="median")
    run = after_one_step("engine", spec, initial_state(spec))
    stats = stats_of(run)
    assert run.state()["raw_lam"] == -2
    assert_near(stats.weights, stats.losses == stats.losses.median(), 1e-12)


def test_a_registered_objective_with_a_sign_takes_the_means_that_need_one():
    register_objective("square", lambda real, fake: -((real - 1) ** 2 + fake**2).mean(1))
    with pytest.raises(SettingError, match="one sign"):
        Config(objective="square", aggregate="harmonic")
    register_objective("square", lambda real, fake: -((real - 1) ** 2 + fake**2).mean(1), sign=-1)
    assert small_trainer(objective="square", aggregate="harmonic").step().aggregate < 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda losses, lam: losses, r"must map tensors \[3\] and \[\] to .* \[\]; got torch.float32 \[3\]"),
        (lambda losses, lam: losses.median(0), "got median"),
        (lambda losses, lam: losses.argmax(), "got torch.int64"),
        (lambda losses: losses.mean(), "fails on tensors .* TypeError"),
        (lambda losses, lam: losses.detach().mean() + lam, "no gradient by the losses"),
        (lambda losses, lam: losses.log().mean(), r"not finite for losses \[3\] in \[-1.*λ = 0.127"),
        (lambda losses, lam: losses @ torch.ones(3, device=losses.device, requires_grad=True), "weights of its own"),
    ],
)
def test_an_aggregate_that_does_not_fit_is_named_before_the_first_step(function, message):
    register_aggregate("misfit", function)
    with pytest.raises(SettingError, match=f"the aggregate 'misfit'.*{message}"):
        small_trainer(aggregate="misfit")


@pytest.mark.parametrize("part", ["value", "loss"])
def test_an_objective_that_does_not_fit_is_named_before_the_first_step(part):
    register_objective("misfit", **{"value": hinge, part: lambda real, fake: (real - fake).mean()})
    with pytest.raises(SettingError, match=rf"the {part} of the objective 'misfit' must map .* \[3\]; got .* \[\]"):
        small_trainer(objective="misfit")


def test_a_mean_over_the_wrong_axis_is_named_when_the_batch_is_as_long_as_the_bank():
    register_objective("misfit", lambda real, fake: (real - fake).mean(0))
    with pytest.raises(SettingError, match="must map"):
        small_trainer(objective="misfit", discriminators=4, batch_size=4)


def test_a_wrong_sign_is_named():
    register_objective("misfit", hinge, sign=1)
    with pytest.raises(SettingError, match="registered with sign=1"):
        small_trainer(objective="misfit")


@pytest.mark.filterwarnings("error")
def test_an_aggregate_is_tried_only_on_what_the_run_gives_it():
    def picky(losses, lam):
        shares = torch.stack([2 * losses.max().sigmoid(), 4 * lam])  # minimax losses are negative
        return losses.mean() + 0 * binary_cross_entropy(shares, torch.ones_like(shares))  # it raises outside [0, 1]

    register_aggregate("picky", picky)
    assert small_trainer(aggregate="picky", lam=0.2).step().aggregate < 0


def test_an_objective_may_view_its_logits_and_draw_noise():
    def noisy(real, fake):
        return hinge(real.view(-1).view_as(real), fake + torch.randn_like(fake))

    register_objective("noisy", noisy)
    check_parity(small_spec(objective="noisy"))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda losses, lam: losses[int(losses.argmin())], "on the host"),
        (lambda losses, lam: losses[losses >= losses.mean()].mean(), "on the host"),
        (lambda losses, lam: losses[random.randrange(len(losses))], "Python's or NumPy's generator"),
    ],
)
def test_an_aggregate_that_cannot_be_captured_is_named_and_still_trains(function, reason):
    register_aggregate("eager", function)
    with pytest.warns(RuntimeWarning, match=f"the aggregate 'eager' cannot be captured.*{reason}"):
        trainer = small_trainer(aggregate="eager")
    assert trainer.step().aggregate.isfinite()


def test_bad_registrations_are_refused():
    with pytest.raises(SettingError, match="built-in aggregate"):
        register_aggregate("max", soft_mean)
    with pytest.raises(SettingError, match="non-empty string"):
        register_aggregate(soft_mean, "mean")
    with pytest.raises(SettingError, match="must be a function"):
        register_objective("mine", hinge, loss=3)


def test_a_saved_config_needs_its_name_registered_only_to_train(monkeypatch):
    register_aggregate("gone", soft_mean)
    spec = small_spec(aggregate="gone")
    saved = json.loads(json.dumps(asdict(spec.config)))
    monkeypatch.delitem(AGGREGATES, "gone")
    with pytest.raises(SettingError, match="a name given to register_aggregate"):
        Config(**saved)
    reopened = replace(spec, config=replace(Config.from_saved(saved), seed=0))
    assert reopened.config == spec.config
    with pytest.raises(SettingError, match=r"call fastgman.register_aggregate\('gone'"):
        after_one_step("engine", reopened, initial_state(reopened))
