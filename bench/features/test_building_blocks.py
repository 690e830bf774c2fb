"""The bank and the ops that other people's loops use."""

from functools import partial

import pytest
import torch
from torch import nn

import fastgman
from bench.features.sizes import DEVICE, SPECS, needs_a_gpu, sizes
from bench.workloads import OWN
from fastgman.functional import soft_mean, squashed_log_loss
from fastgman.utils.devices import has_bf16


@sizes()
def test_the_public_ops(time, size):
    logits = torch.randn((5, 20) if size == "small" else (64, 8192), device=DEVICE, requires_grad=True)

    def ours():
        soft_mean(-squashed_log_loss(logits, True), 1.0).backward()

    def plain():
        values = (0.01 + 0.98 * logits.sigmoid()).log().mean(1)
        (values.softmax(0) * values).sum().backward()

    time("The public ops", ours, "the bare formulas", plain)


@sizes(pytest.param(OWN, marks=needs_a_gpu))
def test_the_bank_module(time, size):
    spec = SPECS[size]
    bank = fastgman.nn.DiscriminatorBank(spec.shape, spec.config).to(DEVICE)
    members = nn.ModuleList(bank.to_modules()).to(memory_format=torch.channels_last)
    images = torch.rand(spec.config.batch_size, *spec.shape, device=DEVICE, requires_grad=True)

    def both_passes(forward, network):
        with torch.autocast(DEVICE.type, torch.bfloat16, has_bf16(DEVICE)):
            logits = forward(images).float()
        logits.mean().backward(inputs=list(network.parameters()), retain_graph=True)
        logits.square().mean().backward(inputs=[images])

    looped = partial(both_passes, lambda x: torch.stack([member(x) for member in members]), members)
    time("`DiscriminatorBank`", partial(both_passes, bank, bank), "a loop of modules", looped)
