"""DiscriminatorBank on the kernels, which run in Triton's interpreter where there is no GPU."""

import warnings
from unittest import mock

import pytest
import torch

from fastgman.engine.dispatch import plan as plans
from fastgman.engine.dispatch.availability import load_kernel
from fastgman.nn import DiscriminatorBank, stack_module
from fastgman.ops import Ops
from tests.support.common import DEVICE, assert_near

TOLERANCE = 1e-4 if DEVICE.type == "cpu" else 2e-3  # cuDNN uses TF32 by default


def planned(implementation):
    """Ops that the bank takes for a plan's, and so pads its batches for."""
    return plans.PlannedOps(**{name: implementation(name) for name in plans.OPS}, plan=None)


def results(bank, images, ops, autocast=None, create_graph=False):
    """The logits and all gradients, with dropout's masks drawn from one seed."""
    images = images.clone().requires_grad_()
    with mock.patch.object(stack_module, "planned_ops", return_value=ops):
        torch.manual_seed(0)
        with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
            logits = bank(images)
        inputs = [images, *bank.parameters()]
        return [logits, *torch.autograd.grad(logits.sin().sum(), inputs, create_graph=create_graph)]


def assert_all_near(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        assert_near(ours, theirs, TOLERANCE)


def tiny_bank(**settings):
    torch.manual_seed(0)
    return DiscriminatorBank((1, 16, 16), **{"discriminators": 2, "width": 16} | settings).to(DEVICE)


def batch(*shape):
    return torch.randn(*shape, 1, 16, 16, device=DEVICE)


def test_the_kernels_give_the_twins_logits_and_gradients():
    bank, images, twins = tiny_bank(dropout=(0.2, 0.5)), batch(2, 5), planned(plans.TWINS.get)
    wanted = results(bank, images, twins)
    assert_all_near(results(bank, images, planned(load_kernel)), wanted)
    assert_all_near(results(bank, images, twins, create_graph=True), wanted)


def test_the_plan_checks_one_set_of_kernels_for_several_batch_sizes_in_half_precision():
    bank, plan = tiny_bank(discriminators=1), plans.Plan(DEVICE, required=True)
    images = batch(5)
    logits = results(bank, images, plan.ops, torch.float16)[0]
    assert_near(logits, bank(images), 5e-3)
    checked = dict(plan.findings)
    assert {finding.choice.partition(" ")[0] for finding in checked.values()} == {"kernel"}
    assert len(checked) == 8  # two layers forward, two back, their weights' gradients, and the head both ways
    results(bank, batch(3), plan.ops, torch.float16)
    assert plan.findings == checked


def test_nothing_is_tried_during_a_capture_and_padding_changes_nothing():
    bank, images, plan = tiny_bank(diverse=True), batch(3), plans.Plan(DEVICE)
    with mock.patch.object(plans, "is_capturing", return_value=True):
        captured = results(bank, images, plan.ops)
    assert not plan.findings
    assert_all_near(captured, results(bank, images, Ops()))


def test_few_sizes_cover_all_batches_at_a_small_cost():
    sizes = {batch: stack_module.padded_batch(batch) for batch in range(1, 1025)}
    assert len(set(sizes.values())) == 24
    assert all(batch <= size < max(batch + 8, 1.25 * batch) for batch, size in sizes.items())


@pytest.mark.gpu
def test_a_users_graph_replays_the_bank():
    bank, images = tiny_bank(), batch(6)

    def gradients():
        return torch.autograd.grad(bank(images).sin().sum(), list(bank.parameters()))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with warnings.catch_warnings(action="error", category=RuntimeWarning), torch.cuda.stream(stream):
        gradients()
    with torch.cuda.graph(graph, stream=stream):
        replayed = gradients()
    images.normal_()
    graph.replay()
    for got, wanted in zip(replayed, gradients(), strict=True):
        assert_near(got, wanted, 1e-5)
