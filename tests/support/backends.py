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


def check_parity(architecture, ops, dtype, steps=3):
    """The stats, every gradient and every change of state equal those of the reference in float64."""
    start = initial_state(architecture)
    exact = dtype == torch.float64
    with own_modes(DEVICE):
        reference, engine = (
            Reference(architecture, feed_of(architecture, DEVICE), start, torch.float64),
            Engine(architecture, feed_of(architecture, DEVICE, ops), start, dtype, ops),
        )
        for step in range(steps):
            for backend in (reference, engine):
                with devices.seeded(step, DEVICE):  # for users' modules
                    backend.step()
            for name, got, wanted in zip(Stats._fields, stats_of(engine), stats_of(reference), strict=True):
                assert_near(got, wanted, 1e-9 if exact else 1e-3, name)
            if step == 0:  # Adam's first mean is a multiple of the gradient
                got, wanted = engine.state(), reference.state()
                for name in filter(lambda name: name.startswith(ADAM_MEAN), start):
                    assert_near(got[name], wanted[name], 1e-9 if exact else 1e-4, name, 1e-15 if exact else 1e-7)
    if exact:
        assert_same_changes(engine.state(), reference.state(), start, 1e-6, floor=1e-11)
    else:
        # Adam blows the rounding of a gradient near 0 up to a full step, so all weights are judged together.
        names = [name for name in start if ADAM_MEAN + name in start]
        states = engine.state(), reference.state()
        moved = [torch.cat([(state[name] - start[name]).flatten() for name in names]) for state in states]
        assert_near(*moved, 2e-2, "the weights' changes")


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

    real = run(mock.patch.object(graph, "can_capture", return_value=False))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the step runs without a CUDA graph")
        assert_equal_states(run(nullcontext() if device.type == "cuda" else recorded_graphs()), real)


def check_replay_safety(architecture, engine_class=Engine):
    check_replay(architecture, Ops(), devices.CPU, engine_class)
    # With no values at all, nothing in the step can depend on one or bring one to the host.
    engine_class(architecture, feed_of(architecture, "meta"), initial_state(architecture), torch.float32, Ops()).step()
