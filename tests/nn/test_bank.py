"""fastgman.nn.DiscriminatorBank, against the plain modules that it converts to."""

import gc
import weakref
from copy import deepcopy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fastgman import Config, SettingError
from fastgman.engine.stack import Stack
from fastgman.nn import DiscriminatorBank
from tests.support import strategies
from tests.support.common import DEVICE, assert_equal_states, assert_near, small_trainer


def small_bank(**settings):
    return DiscriminatorBank((1, 16, 16), **({"discriminators": 3, "width": 16} | settings)).to(DEVICE)


def batch(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, device=DEVICE, requires_grad=True)


def gradients_as_modules(bank):
    holder = deepcopy(bank)
    for target, source in zip(holder.parameters(), bank.parameters(), strict=True):
        target.data = source.grad
    return holder.to_modules()


@settings(max_examples=20)
@given(strategies.specs(), st.booleans(), st.booleans())
def test_logits_and_first_and_second_derivatives_equal_plain_modules(spec, shared, penalised):
    bank = DiscriminatorBank(spec.shape, spec.config).to(DEVICE, torch.float64).eval()
    modules, count = bank.to_modules(), spec.config.discriminators
    images = batch(*([] if shared else [count]), 3, *spec.shape, dtype=torch.float64)

    def plain(x):
        return torch.stack([module(x if shared else x[i]) for i, module in enumerate(modules)])

    def differentiate(network):
        x = images.detach().requires_grad_()
        logits = network(x)
        loss = logits.sin().sum()
        if penalised:
            loss = loss + torch.autograd.grad(logits.tanh().sum(), x, create_graph=True)[0].square().sum()
        loss.backward()
        return logits, x.grad

    for got, wanted in zip(differentiate(bank), differentiate(plain), strict=True):
        assert_near(got, wanted, 1e-10)
    for holder, module in zip(gradients_as_modules(bank), modules, strict=True):
        for got, weight in zip(holder.parameters(), module.parameters(), strict=True):
            assert_near(got, weight.grad, 1e-10)


@pytest.mark.parametrize("slope", [0, 0.2])
def test_both_derivatives_match_finite_differences_under_dropout(slope):
    torch.manual_seed(0)
    bank = small_bank(dropout=(0.3, 0.7), slope=slope, diverse=True).double()
    names, weights = zip(*bank.named_parameters(), strict=True)
    weights = [(weight + 0.01 * torch.randn_like(weight)).detach().requires_grad_() for weight in weights]

    def logits(images, *weights):
        torch.manual_seed(1)
        return torch.func.functional_call(bank, dict(zip(names, weights, strict=True)), images)

    inputs = (batch(2, 1, 16, 16, dtype=torch.float64), *weights)
    assert torch.autograd.gradcheck(logits, inputs, fast_mode=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(logits, inputs, fast_mode=True, nondet_tol=1e-12)


def test_dropout_is_fresh_in_training_and_absent_in_evaluation():
    bank, images = small_bank(dropout=0.5), batch(4, 1, 16, 16)
    assert not torch.equal(bank(images), bank(images))
    assert torch.equal(bank.eval()(images), bank(images))


def test_two_backward_passes_share_their_work_and_skip_what_they_do_not_need():
    bank, images = small_bank(), batch(4, 1, 16, 16)
    first, second = bank(images), bank(2 * images)  # a later call must not disturb an earlier one
    spies = {
        name: mock.create_autospec(getattr(Stack, name), side_effect=getattr(Stack, name))
        for name in ("backward", "weight_gradients", "image_gradients")
    }
    with mock.patch.multiple(Stack, **spies):
        first.sum().backward(inputs=list(bank.parameters()), retain_graph=True)
        first.sum().backward(inputs=[images])
    assert [spy.call_count for spy in spies.values()] == [1, 1, 1]
    assert_near(images.grad, torch.autograd.grad(bank(images).sum(), images)[0], 1e-6)
    next(bank.parameters()).detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.sum().backward()


def test_it_follows_autocast_and_keeps_float32_gradients():
    bank, images = small_bank(), batch(8, 1, 16, 16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        rounded = bank(images)
    rounded.sum().backward()
    assert 1e-4 < (rounded - bank(images)).norm() / rounded.norm() < 0.03
    assert {tensor.grad.dtype for tensor in (images, *bank.parameters())} == {torch.float32}


def test_modules_go_in_and_out_unchanged_in_any_order():
    modules = small_trainer(discriminators=6, diverse=True).fit(1).discriminators()
    modules = [modules[i] for i in (3, 0, 4, 1, 5)]
    bank, images = DiscriminatorBank.from_modules(modules), torch.randn(2, 1, 16, 16)
    assert_near(bank(images), torch.stack([module(images) for module in modules]), 1e-5)
    for got, wanted in zip(bank.to_modules(), modules, strict=True):
        assert repr(got) == repr(wanted)
        assert_equal_states(got.state_dict(), wanted.state_dict())


def hand_made(*middle, conv=None):
    return nn.Sequential(conv or nn.Conv2d(3, 5, 4, 2, 1), *middle, nn.Flatten(), nn.Linear(5 * 6 * 6, 1))


def test_a_hand_made_module_of_the_banks_form_is_taken():
    module, images = hand_made(nn.LeakyReLU(0.1, inplace=True)), torch.randn(2, 3, 12, 12)
    assert_near(DiscriminatorBank.from_modules([module])(images)[0], module(images)[:, 0], 1e-5)


def test_a_rectangle_goes_in_and_out_although_its_weights_would_fit_a_square():
    bank = DiscriminatorBank((3, 16, 64), discriminators=2, width=32, min_width=24)
    modules, images = bank.to_modules(), torch.randn(2, 3, 16, 64)
    assert [modules[0].conv0.out_channels, modules[0].conv1.out_channels] == [24, 32]
    assert_near(DiscriminatorBank.from_modules(modules)(images), bank(images), 1e-6)


def test_a_hand_made_module_for_rectangles_needs_their_shape():
    module = nn.Sequential(nn.Conv2d(3, 5, 4, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(5 * 4 * 6, 1))
    images = torch.randn(2, 3, 8, 12)
    assert_near(DiscriminatorBank.from_modules([module], (3, 8, 12))(images)[0], module(images)[:, 0], 1e-5)
    for shape in (None, (3, 8, 8), (1, 8, 12), (3, 3, 32)):
        with pytest.raises(SettingError, match="give from_modules their image_shape"):
            DiscriminatorBank.from_modules([module], shape)


@pytest.mark.parametrize(
    "build",
    [
        lambda: hand_made(nn.GELU()),
        lambda: hand_made(nn.BatchNorm2d(5), nn.ReLU()),
        lambda: hand_made(nn.ReLU(), nn.Dropout2d()),
        lambda: hand_made(nn.ReLU(), conv=nn.Conv2d(3, 5, 3, 2, 1)),
        lambda: hand_made(nn.ReLU(), conv=nn.utils.spectral_norm(nn.Conv2d(3, 5, 4, 2, 1))),
        lambda: nn.Linear(3, 1),
    ],
)
def test_a_module_that_the_bank_would_compute_wrongly_is_refused(build):
    with pytest.raises(SettingError, match="discriminator 0 is not of the bank's form"):
        DiscriminatorBank.from_modules([build()])


def test_a_finished_backward_pass_frees_the_activations():
    loss = small_bank().to(memory_format=torch.channels_last)(batch(4, 1, 16, 16)).sum()
    gc.collect()
    alive = [weakref.ref(each) for each in gc.get_objects() if type(each) is Stack]
    loss.backward()
    assert sum(stack() is None for stack in alive) == 1


def test_bad_arguments_are_refused():
    with pytest.raises(SettingError, match="unknown setting 'seed'"):
        small_bank(seed=1)
    with pytest.raises(SettingError, match=r"config must be a fastgman\.Config"):
        DiscriminatorBank((1, 16, 16), {"width": 16})
    with pytest.raises(SettingError, match="image_shape must be"):
        DiscriminatorBank((1, 28, 28), Config())
    with pytest.raises(SettingError, match=r"\[B, 1, 16, 16\] or \[3, B, 1, 16, 16\]"):
        small_bank()(batch(2, 4, 1, 16, 16))
