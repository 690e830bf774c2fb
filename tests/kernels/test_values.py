"""Each kernel against its twin in float64: on the GPU if there is one, else in Triton's interpreter."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastgman.engine.plan import load_kernel
from fastgman.kernels import log_loss as log_loss_module
from fastgman.ops import Ops
from tests.kernels import planted
from tests.support import strategies
from tests.support.common import DEVICE, assert_near, seeded
from tests.support.oracles import check_log_loss, check_soft_mean

TWINS = Ops()
keys, steps = st.integers(-(2**63), 2**63 - 1), st.sampled_from([0, 1, 12_000, 2**33])
interpreted = pytest.mark.skipif(DEVICE.type == "cuda", reason="checks the interpreter's fixture")


@given(strategies.logits(), st.booleans(), strategies.epsilons, st.sampled_from([torch.float32, torch.float16]))
def test_log_loss(logits, real, epsilon, dtype):
    check_log_loss(load_kernel("log_loss"), logits.to(DEVICE, dtype), real, epsilon)


@given(strategies.values(), strategies.lams, strategies.kinds)
def test_soft_mean(values, lam, kind):
    check_soft_mean(load_kernel("soft_mean"), values.to(DEVICE), lam, kind)


@given(keys, steps, st.sampled_from([1, 7, 1024, 2500]))
def test_random_words(key, step, count):
    got, wanted = torch.zeros(count, dtype=torch.int64, device=DEVICE), torch.zeros(count, dtype=torch.int64)
    load_kernel("random_words")(key, torch.tensor(step, device=DEVICE), got)
    TWINS.random_words(key, torch.tensor(step), wanted)
    assert torch.equal(got.cpu(), wanted)


@given(keys, steps, st.sampled_from([1, 100, 130]), st.sampled_from([1, 2, 97, 60_000, 2**31 + 11]))
def test_shuffled_indices(key, step, count, total):
    got = load_kernel("shuffled_indices")(key, torch.tensor(step, device=DEVICE), count, total)
    assert torch.equal(got.cpu(), TWINS.shuffled_indices(key, torch.tensor(step), count, total))


@given(
    st.sampled_from([5, 1024, 2100]),
    st.sampled_from([1, 2, 100, 10**7]),
    st.sampled_from([(0.5, 0.999), (0, 0.99), (0.9, 0)]),
    st.sampled_from([None, 1e-3]),
    st.sampled_from([None, 0.05, 3.0]),
    st.booleans(),
)
def test_adam(count, step, betas, clip, ema, rounds):
    source = seeded(count + step)
    weights, gradients, mean, root, average = torch.randn(5, count, generator=source) * 1e-3
    half = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter rounds to bf16 wrongly
    rounded, average = torch.zeros(count * rounds, dtype=half), average[: count // 2] * 0 if ema else average[:0]
    before = [weights, gradients, mean, root**2, rounded, average]
    got, wanted = [t.to(DEVICE, copy=True) for t in before], [t.double() for t in before]
    load_kernel("adam")(*got, torch.tensor(step, device=DEVICE), 1e-3, betas, clip, ema)
    TWINS.adam(*wanted, torch.tensor(step), 1e-3, betas, clip, ema)

    for index, name in ((0, "weights"), (1, "gradients"), (2, "mean"), (3, "square"), (5, "average")):
        if len(before[index]):
            rounding = 2.0**-23 * before[index].abs().max()
            assert_near(got[index].cpu().double() - before[index], wanted[index] - before[index], 1e-5, name, rounding)
    assert torch.equal(got[4], got[0][: len(rounded)].to(half))


def test_the_check_fails_on_a_planted_wrong_value(monkeypatch):
    scalars = log_loss_module._scalars
    monkeypatch.setattr(
        log_loss_module, "_scalars", lambda logits, real, epsilon: scalars(logits, real, epsilon * 1.01)
    )
    with pytest.raises(AssertionError, match="error"):
        check_log_loss(load_kernel("log_loss"), torch.linspace(-5, 5, 12, device=DEVICE).view(2, 6), True, 0.01)


@interpreted
def test_the_check_fails_on_a_planted_store_out_of_bounds():
    with pytest.raises(Exception, match="out of bounds"):
        planted.fill[(1,)](torch.zeros(16)[:10], 11, 0)


@interpreted
def test_the_check_fails_on_a_planted_race():
    with pytest.raises(AssertionError, match="written twice"):
        planted.fill[(2,)](torch.zeros(32), 10, 9)
