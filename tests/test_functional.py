"""The public ops, through their torch formulas and through their kernels."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastgman import SettingError, functional
from fastgman.functional import soft_mean, squashed_log_loss
from fastgman.method import aggregates, formulas
from fastgman.method.aggregates import MEANS
from tests.support import strategies
from tests.support.common import DEVICE, assert_near, needs_triton, seeded
from tests.support.oracles import check_log_loss, check_soft_mean


@pytest.fixture(params=["torch", pytest.param("kernels", marks=needs_triton)])
def path(request, monkeypatch):
    monkeypatch.setattr(functional, "_suits_kernels", lambda tensor: request.param == "kernels")


def tensor(data):
    return torch.tensor(data, dtype=torch.float32, device=DEVICE, requires_grad=True)


def test_log_loss_by_hand(path):
    logits = tensor([[0, math.log(3)], [1e4, -1e4]])  # σ = 1/2, 3/4, 1 and 0; at ε = 0.1, D = 0.5, 0.7, 0.9 and 0.1
    real, fake = squashed_log_loss(logits, True, 0.1), squashed_log_loss(logits, False, 0.1)
    assert real.tolist() == pytest.approx([-math.log(0.35) / 2, -math.log(0.09) / 2])
    assert fake.tolist() == pytest.approx([-math.log(0.15) / 2, -math.log(0.09) / 2])
    real.sum().backward()  # -(1 - 2ε)·σ·(1 - σ) / D / B
    assert logits.grad.flatten().tolist() == pytest.approx([-0.2, -0.15 / 0.7 / 2, 0, 0])


def test_without_squashing_a_wrong_verdict_costs_its_logit(path):
    logits = tensor([[-1e4], [1e4]])
    losses = squashed_log_loss(logits, True, 0)
    losses.sum().backward()
    assert (losses.tolist(), logits.grad.tolist()) == ([1e4, 0], [[-1], [0]])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("kind", "plain", "leaning"), [("arithmetic", 2.5, 3.25), ("geometric", 2, 4**0.75), ("harmonic", 1.6, 16 / 7)]
)
def test_soft_mean_by_hand(path, sign, kind, plain, leaning):
    values = tensor([sign, 4 * sign])
    assert soft_mean(values, 0, kind).item() == pytest.approx(sign * plain)
    assert soft_mean(values, 1e6, kind).item() == max(sign, 4 * sign)
    if sign > 0:  # weights of 1/4 and 3/4
        assert soft_mean(values, math.log(3) / 3, kind).item() == pytest.approx(leaning)


@pytest.mark.parametrize("kind", MEANS)
@pytest.mark.parametrize("value", [-1.386, 0.7, 1e4])
def test_tied_values_share_the_gradient_equally_at_any_lam(path, kind, value):
    values, lam = tensor([value] * 7), tensor(1e6)
    soft_mean(values, lam, kind).backward()
    assert values.grad.tolist() == pytest.approx([1 / 7] * 7)
    assert lam.grad.item() == 0


@pytest.mark.parametrize("kind", MEANS)
@pytest.mark.parametrize("data", [[0, -1, -2], [0, 0], [0, 1, 1e4], [-1e-20, -1e4]])
@pytest.mark.parametrize("lam", [0, 1, 1e6])
def test_a_value_of_zero_gives_finite_results(path, kind, data, lam):
    values, lam = tensor(data), tensor(lam)
    mean = soft_mean(values, lam, kind)
    mean.backward()
    assert min(data) - 2e-12 <= mean.item() <= max(data) + 2e-12
    assert torch.cat([values.grad, lam.grad[None]]).isfinite().all()


@pytest.mark.parametrize("kind", MEANS)
def test_nan_is_not_hidden(path, kind):
    assert squashed_log_loss(tensor([[0, math.nan]]), True, 0.01).isnan().all()
    assert soft_mean(tensor([-1, math.nan, -2]), 1.0, kind).isnan()
    assert soft_mean(tensor([-1, 2]), 1.0, kind).isnan() == (kind != "arithmetic")


@given(strategies.values(), strategies.lams, strategies.lams, strategies.kinds)
def test_the_mean_lies_between_the_extremes_and_rises_with_lam(path, values, first, second, kind):
    low, high = (soft_mean(values.to(DEVICE), lam, kind).item() for lam in sorted([first, second]))
    ordered = [values.min().item(), low, high, values.max().item()]
    for smaller, larger in pairwise(ordered):
        assert smaller <= larger + 1e-5 * abs(larger)


@settings(max_examples=300)
@given(strategies.values(), strategies.lams, strategies.kinds)
def test_the_soft_mean_keeps_its_precision_in_float32(values, lam, kind):
    check_soft_mean(aggregates.soft_mean, values, lam, kind)


@given(strategies.logits(), st.booleans(), strategies.epsilons)
def test_the_log_loss_keeps_its_precision_in_float32(logits, real, epsilon):
    check_log_loss(formulas.log_loss, logits, real, epsilon)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("kind", MEANS)
def test_the_formulas_equal_their_definitions_and_finite_differences(sign, kind):
    logits = (3 * torch.randn(6, 4, dtype=torch.float64, generator=seeded())).requires_grad_()
    lam = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    values = -sign * (0.05 + 0.9 * logits.sigmoid()).log().mean(1)
    weights = torch.softmax(lam * values, 0)
    defined = {
        "arithmetic": weights @ values,
        "geometric": sign * (weights @ values.abs().log()).exp(),
        "harmonic": 1 / (weights @ (1 / values)),
    }

    def ours(logits, lam):
        return soft_mean(sign * squashed_log_loss(logits, True, 0.05), lam, kind)

    assert_near(ours(logits, lam), defined[kind], 1e-12)
    assert torch.autograd.gradcheck(ours, (logits, lam))


def game(logits, raw_lam):
    values = -squashed_log_loss(logits, True, 0.01) - squashed_log_loss(2 * logits, False, 0.01)
    return soft_mean(values, torch.nn.functional.softplus(raw_lam), "geometric") + soft_mean(values, 2.0)


def outputs_of(function, logits):
    inputs = logits.detach().requires_grad_(), tensor([0.3])
    result = function(*inputs)
    return result, *torch.autograd.grad(result.sum(), inputs)


def test_the_ops_compile_as_one_graph(path):
    torch.compiler.reset()
    compiled = torch.compile(game, fullgraph=True, backend="inductor" if DEVICE.type == "cuda" else "aot_eager")
    for shape in [(5, 20), (3, 7)]:
        logits = torch.randn(shape, generator=seeded()).to(DEVICE)
        for got, wanted in zip(outputs_of(compiled, logits), outputs_of(game, logits), strict=True):
            assert_near(got, wanted, 1e-5)


def test_leading_axes_are_independent_rows_and_results_are_float32(path):
    logits = torch.randn(2, 3, 9, generator=seeded()).to(DEVICE, torch.float16)
    together, apart = outputs_of(game, logits), [outputs_of(game, row) for row in logits]
    assert together[0].dtype == torch.float32
    assert_near(together[0], torch.stack([row[0] for row in apart]), 1e-6)
    assert_near(together[1], torch.stack([row[1] for row in apart]), 1e-3)
    assert_near(together[2], sum(row[2] for row in apart), 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: soft_mean(x, 1.0, "median"), "kind must be one of 'arithmetic', 'geometric', 'harmonic'"),
        (lambda x: soft_mean(x, float("inf")), "lam must be a finite number"),
        (lambda x: soft_mean(x, x), "lam must be one number"),
        (lambda x: soft_mean(x[:0], 1.0), "values must be a non-empty"),
        (lambda x: soft_mean([1.0], 1.0), "values must be a tensor"),
        (lambda x: squashed_log_loss(x, True, 0.5), "epsilon must be a number ≥ 0 and < 0.5"),
        (lambda x: squashed_log_loss(x, "fake"), "real must be one of True, False"),
        (lambda x: squashed_log_loss(x.long(), True), "logits must be a non-empty floating-point"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(SettingError, match=message):
        call(torch.ones(3))


def test_forward_mode_and_torch_func_avoid_the_kernels():
    seen, x = [], torch.linspace(-1, 1, 6, device=DEVICE).view(2, 3)

    def loss(logits):
        seen.append(functional.is_transformed())
        return soft_mean(squashed_log_loss(logits, True), 1.0)

    slope = torch.func.grad(loss)(x).sum()
    with torch.autograd.forward_ad.dual_level():
        dual = loss(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))
        assert_near(torch.autograd.forward_ad.unpack_dual(dual).tangent, slope, 1e-6)
    loss(x)
    assert seen == [True, True, False]
    assert_near(torch.compile(soft_mean, fullgraph=True, backend="eager")(x, 1.0), soft_mean(x, 1.0), 1e-6)
