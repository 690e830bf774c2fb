"""The engine on its kernels, and the check that each kernel must pass before a run trusts it."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

from fastgman import RunError, Stats
from fastgman.devices import own_modes
from fastgman.engine import plan
from fastgman.engine.step import Engine
from fastgman.ops import Ops
from fastgman.state import ADAM_MEAN, initial_state
from tests.support import strategies
from tests.support.backends import check_replay, feed_of, stats_of
from tests.support.common import DEVICE, assert_equal_states, assert_near, small_architecture, small_trainer, state_of


@settings(max_examples=10)
@given(strategies.architectures())
def test_the_engine_on_kernels_equals_the_engine_on_twins(drawn):
    """The twins' engine equals the reference in float64, which the kernels lack.

    In float32 a last-digit difference in a weight can flip a ReLU, and a λ of 1e6 magnifies one in a value. So both
    engines start each update from one state, and large λ is left to the kernel's own test.
    """
    lam = 1.0 if drawn.config.lam == 1e6 else drawn.config.lam
    architecture = replace(drawn, config=replace(drawn.config, critic_steps=1, update="simultaneous", lam=lam))
    state, both = initial_state(architecture), (plan.choose_ops("triton", DEVICE), Ops())
    weights = [name for name in state if ADAM_MEAN + name in state]
    for _ in range(3):
        with own_modes(DEVICE):
            engines = [
                Engine(architecture, feed_of(architecture, DEVICE, ops), state, torch.float32, ops) for ops in both
            ]
            for engine in engines:
                engine.step()
        for name, got, wanted in zip(Stats._fields, *map(stats_of, engines), strict=True):
            assert_near(got, wanted, 1e-5, name)
        got, wanted = (engine.state() for engine in engines)
        for name in weights:
            assert_near(got[ADAM_MEAN + name], wanted[ADAM_MEAN + name], 1e-4, name, floor=1e-7)
        # Adam blows the rounding of a gradient near 0 up to a full step, so all weights are judged together.
        changes = [torch.cat([(each[name] - state[name]).flatten() for name in weights]) for each in (got, wanted)]
        assert_near(*changes, 1e-2, "the weights' changes")
        state = wanted


@pytest.mark.parametrize(
    "settings",
    [
        {"critic_steps": 2, "update": "alternating", "clip": 0.1, "penalty": "gp"},
        {"aggregate": "harmonic", "objective": "nonsaturating", "lam": 2},
    ],
)
def test_the_engine_on_kernels_is_safe_to_replay(settings):
    check_replay(small_architecture(**settings), plan.choose_ops("triton", DEVICE), DEVICE)


def idle_adam(*args):
    """Leaves the weights within 1e-3 of right, as any kernel that did nothing would."""


def broken(*args):
    raise RuntimeError("Failed to find C compiler")


def steep_log_loss(logits, real, epsilon):
    losses = Ops().log_loss(logits, real, epsilon)
    return losses + 0.01 * (losses - losses.detach())


def repeating_indices(key, step, count, total):
    return step.new_zeros(count)


FAULTS = {"adam": idle_adam, "soft_mean": broken, "log_loss": steep_log_loss, "shuffled_indices": repeating_indices}


@pytest.fixture(params=FAULTS)
def faulty(request, monkeypatch):
    name = request.param
    monkeypatch.setattr(plan, "load_kernel", lambda op: FAULTS[name] if op == name else getattr(Ops(), op))
    return name


def test_a_faulty_kernel_stops_the_triton_backend_and_changes_nothing(faulty):
    trainer = small_trainer(backend="triton")
    with pytest.raises(RunError, match=f"kernel {faulty} cannot be used"):
        trainer.step()
    assert trainer.steps == 0
    assert torch.equal(trainer.generator(ema=False).project.weight, small_trainer().generator(ema=False).project.weight)


def test_auto_names_a_faulty_kernel_once_and_uses_its_twin(faulty, monkeypatch):
    wanted = small_trainer(backend="torch").fit(3)
    monkeypatch.setattr("fastgman.trainer.choose_ops", lambda name, device: plan.choose_ops(name, torch.device("cuda")))
    with pytest.warns(RuntimeWarning, match=f"kernel {faulty} cannot be used") as caught:
        got = small_trainer(backend="auto").fit(3)
    assert sum("kernel" in str(warning.message) for warning in caught) == 1
    assert_equal_states(state_of(got), state_of(wanted))
