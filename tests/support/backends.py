"""Checks of a whole engine: against the reference, and under replay."""

import warnings
from contextlib import nullcontext
from unittest import mock

import torch

from fastgman import devices
from fastgman.devices import own_modes
from fastgman.engine import graph
from fastgman.engine.step import Engine
from fastgman.feeds import Resident
from fastgman.game import Stats
from fastgman.ops import Ops
from fastgman.reference import Reference
from fastgman.state import ADAM_MEAN, initial_state

from .common import DEVICE, assert_equal_states, assert_near, assert_same_changes, noise_images, seeded
from .replay import recorded_graphs

BACKENDS = {"reference": Reference, "engine": lambda *args: Engine(*args, Ops())}


def after_one_step(backend, architecture, state, dtype=torch.float64):
    with own_modes(DEVICE):
        run = BACKENDS[backend](architecture, feed_of(architecture, DEVICE), state, dtype)
        run.step()
    return run


def uncaptured():
    return mock.patch.object(graph, "can_capture", return_value=False)


def stats_of(backend):
    return Stats.unpacked(backend.stats())


def feed_of(architecture, device, ops=None):
    pixels = architecture.pixels
    data = (
        noise_images(23, *architecture.shape[:2])
        if pixels
        else torch.randn(23, *architecture.shape, generator=seeded())
    )
    return Resident(data.to(device), architecture.config, ops or Ops())


def check_parity(architecture, steps=3):
    """In float64, the engine's stats, every gradient and every change of state equal the reference's."""
    start, feed = initial_state(architecture), feed_of(architecture, DEVICE)
    with own_modes(DEVICE):
        reference, engine = (
            BACKENDS[name](architecture, feed, start, torch.float64) for name in ("reference", "engine")
        )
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


def check_replay(architecture, ops, device, engine_class=Engine, steps=3):
    """Replays of one captured step equal real steps, bit for bit. A CPU replays a recording."""
    data, start = feed_of(architecture, device, ops), initial_state(architecture)

    def run(mode):
        with mode, own_modes(device):
            engine, stats = engine_class(architecture, data, start, torch.float32, ops), {}
            for step in range(steps):
                with devices.seeded(step, device):
                    engine.step()
                stats[f"the stats of step {step}"] = engine.stats()
        return engine.state() | stats

    real = run(uncaptured())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the step runs without a CUDA graph")
        assert_equal_states(run(nullcontext() if device.type == "cuda" else recorded_graphs()), real)


def check_replay_safety(architecture, engine_class=Engine):
    check_replay(architecture, Ops(), devices.CPU, engine_class)
    # With no values at all, nothing in the step can depend on one or bring one to the host.
    engine_class(architecture, feed_of(architecture, "meta"), initial_state(architecture), torch.float32, Ops()).step()
