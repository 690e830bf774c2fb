"""The engine on its kernels, and the check that each kernel must pass before a run trusts it."""

import pytest
import torch
from hypothesis import given, settings

from fastgman import RunError
from fastgman.engine import plan
from fastgman.ops import Ops
from tests.support import strategies
from tests.support.backends import check_parity, check_replay
from tests.support.common import DEVICE, assert_equal_states, small_architecture, small_trainer, state_of


@settings(max_examples=10)
@given(strategies.architectures())
def test_the_engine_on_kernels_equals_the_reference(architecture):
    check_parity(architecture, plan.choose_ops("triton", DEVICE), torch.float32)


@pytest.mark.parametrize("settings", [{}, {"aggregate": "harmonic", "objective": "nonsaturating", "lam": 2}])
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
