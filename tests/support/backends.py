"""Checks of a whole engine: against the reference, and under replay."""

import warnings
from contextlib import nullcontext
from unittest import mock

import torch

from fastgman.data.feeds import Resident
from fastgman.distributed.ranks import ALONE
from fastgman.engine import graph
from fastgman.engine.step import Engine
from fastgman.method.stats import Stats
from fastgman.models.state import ADAM_MEAN, initial_state
from fastgman.ops import Ops
from fastgman.reference import Reference
from fastgman.utils import devices
from fastgman.utils.devices import deterministic_mode

from .common import DEVICE, assert_equal_states, assert_near, assert_same_changes, seeded
from .replay import recorded_graphs

# torch has a meta kernel for fused Adam with a number for its rate, and none for a tensor. It returns nothing.
torch.library.register_fake("aten::_fused_adam_.tensor_lr", lambda *args, **kwargs: None)

BACKENDS = {"reference": Reference, "engine": lambda *args: Engine(*args, Ops())}


def after_one_step(backend, spec, state, dtype=torch.float64):
    with deterministic_mode(DEVICE):
        run = BACKENDS[backend](spec, feed_of(spec, DEVICE), state, dtype)
        run.step()
    return run


def uncaptured():
    return mock.patch.object(graph, "can_capture", return_value=False)


def stats_of(backend):
    return Stats.unpacked(backend.stats())


def feed_of(spec, device, ops=None, ranks=ALONE):
    shape = (23, *spec.shape)
    if spec.pixels:
        data = torch.randint(256, shape, dtype=torch.uint8, generator=seeded())
    else:
        data = torch.randn(shape, generator=seeded())
    labels = torch.arange(23) % len(spec.classes) if spec.classes else None
    return Resident(data.to(device), spec.config, ops or Ops(), ranks, labels)


def check_parity(spec, steps=3):
    """In float64, the engine's stats, every gradient and every change of state equal the reference's."""
    start, feed = initial_state(spec), feed_of(spec, DEVICE)
    with deterministic_mode(DEVICE):
        reference, engine = (BACKENDS[name](spec, feed, start, torch.float64) for name in ("reference", "engine"))
        for step in range(steps):
            for backend in (reference, engine):
                with devices.seeded(step, DEVICE):  # for users' modules
                    backend.step()
            for name, got, wanted in zip(Stats._fields, stats_of(engine), stats_of(reference), strict=True):
                assert_near(got, wanted, 1e-9, name)
            if step == 0:  # Adam's first mean is a multiple of the gradient
                got, wanted = engine.state(), reference.state()
                for name in filter(lambda name: name.startswith(ADAM_MEAN), start):
                    assert_near(got[name], wanted[name], 1e-9, name, 1e-15)
    assert_same_changes(engine.state(), reference.state(), start, 1e-6, floor=1e-11)


def check_replay(spec, ops, device, engine_class=Engine, steps=3):
    """Replays of one captured step equal real steps, bit for bit. A CPU replays a recording."""
    data, start = feed_of(spec, device, ops), initial_state(spec)

    def run(mode):
        with mode, deterministic_mode(device):
            engine, stats = engine_class(spec, data, start, torch.float32, ops), {}
            for step in range(steps):
                with devices.seeded(step, device):
                    engine.step()
                stats[f"the stats of step {step}"] = engine.stats()
        return engine.state() | stats

    real = run(uncaptured())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the step runs without a CUDA graph")
        assert_equal_states(run(nullcontext() if device.type == "cuda" else recorded_graphs()), real)


def check_replay_safety(spec, engine_class=Engine):
    check_replay(spec, Ops(), devices.CPU, engine_class)
    # With no values at all, nothing in the step can depend on one or bring one to the host.
    engine_class(spec, feed_of(spec, "meta"), initial_state(spec), torch.float32, Ops()).step()
