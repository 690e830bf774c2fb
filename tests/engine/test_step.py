"""The fused engine against the reference, and the laws that both must obey."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastgman import Config
from fastgman.models.spec import RunSpec
from fastgman.models.state import ADAM_MEAN, initial_state
from fastgman.ops.cpu import chunks, conv_layout
from tests.support import strategies
from tests.support.backends import BACKENDS, after_one_step, check_parity, check_replay_safety, stats_of
from tests.support.common import DEVICE, assert_near, small_spec


@settings(max_examples=80)
@given(strategies.specs(), st.booleans(), st.booleans())
def test_the_engine_equals_the_reference_and_is_safe_to_replay(spec, small_chunks, deep):
    limits = {"_CHUNK_ELEMENTS": 2000, "_GROUPED_ELEMENTS": 700} if small_chunks else {}
    deep = deep and DEVICE.type == "cpu"
    with mock.patch.dict(vars(chunks), limits), mock.patch.object(conv_layout, "_suits_depth", return_value=deep):
        check_parity(spec)
    check_replay_safety(spec)


@pytest.mark.parametrize(
    ("side", "channels", "changes"),
    [
        (64, 3, {"discriminators": 4, "diverse": True, "width": 80}),
        (128, 4, {"discriminators": 2}),
        (256, 1, {"discriminators": 1}),
        (16, 1, {"discriminators": 64}),
        (16, 3, {"discriminators": 67, "diverse": True, "split_batch": False}),
    ],
)
def test_the_engine_equals_the_reference_at_the_limits(side, channels, changes):
    config = Config(**({"width": 16, "batch_size": 1, "dropout": (0.3, 0.7)} | changes))
    check_parity(RunSpec(config, (channels, side, side)), steps=2)


@pytest.mark.parametrize("preset", [(), ("paper",), ("wgan-gp",)])
def test_bf16_gradients_point_the_same_way_as_exact_ones(preset):
    spec = RunSpec(Config.preset(*preset, width=64, batch_size=16, critic_steps=1, dropout=(0.3, 0.7)), (3, 32, 32))
    start = initial_state(spec)
    engine = after_one_step("engine", spec, start, torch.bfloat16)
    reference = after_one_step("reference", spec, start)
    assert_near(stats_of(engine).values, stats_of(reference).values, 1e-2)
    got, wanted = engine.state(), reference.state()
    assert all(tensor.dtype == start[name].dtype for name, tensor in got.items())
    # bf16 flips about one ReLU in 300, and a gradient's error goes with the root of that share, layer by layer.
    for name in filter(lambda name: name.startswith(ADAM_MEAN) and name.endswith("weight"), start):
        assert_near(got[name], wanted[name], 0.2, name)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("split_batch", [True, False])
def test_no_discriminators_gradient_depends_on_anothers_weights(backend, split_batch):
    spec = small_spec(lam=5.0, split_batch=split_batch)
    start = initial_state(spec)
    changed = {name: tensor * 1.5 if name.startswith("discriminators.1.") else tensor for name, tensor in start.items()}
    first, second = (after_one_step(backend, spec, state).state() for state in (start, changed))
    for name in filter(lambda name: name.startswith(ADAM_MEAN) and name.endswith("weight"), start):
        independent = ".discriminators." in name and ".discriminators.1." not in name
        assert torch.equal(first[name], second[name]) == independent, name


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_worked_by_hand(backend):
    """With zero weights each logit is its head's bias. At ε = 0, biases of 0 and log 3 give D = 1/2 and 3/4."""
    spec = small_spec(discriminators=2, epsilon=0, betas=(0.5, 0.9), lr=0.01, discriminator_lr=None)
    start = {
        name: tensor * 0 if name.startswith("discriminators") else tensor
        for name, tensor in initial_state(spec).items()
    }
    start["discriminators.1.head.bias"] += 1.0986123
    run = after_one_step(backend, spec, start)
    stats, state = stats_of(run), run.state()
    assert stats.values.tolist() == pytest.approx([-1.386294, -1.673976])  # log(1/4) and log(3/16)
    assert float(stats.lam) == pytest.approx(0.126928)  # log(1 + e^-2)
    assert float(stats.aggregate) == pytest.approx(-1.527509)  # the weights are 0.509128 and 0.490872
    assert stats.weights.tolist() == pytest.approx([0.509128, 0.490872], rel=1e-5)
    # -∂V/∂bias = D - (1 - D) = 1/2, and Adam's first step is the rate.
    assert float(state["adam_mean.discriminators.1.head.bias"]) == pytest.approx(0.25)
    assert float(state["discriminators.1.head.bias"]) == pytest.approx(1.0886123)
    assert float(state["discriminators.0.head.bias"]) == pytest.approx(0, abs=1e-9)
    # ∂/∂Λ = σ(-2)·(the weighted variance of V - c) = 0.119203·(0.020683 - 0.001)
    assert float(state["adam_mean.raw_lam"]) == pytest.approx(0.5 * 0.0023463, rel=1e-4)
    assert float(state["raw_lam"]) == pytest.approx(-2.01)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_average_has_the_half_life_that_ema_names(backend):
    spec = small_spec(ema=1.0)  # at step 1, a half-life of one step
    start, name = initial_state(spec), "generator.conv0.weight"
    state = after_one_step(backend, spec, start).state()
    assert_near(state["average." + name] - start[name], (state[name] - start[name]) / 2, 1e-9)
