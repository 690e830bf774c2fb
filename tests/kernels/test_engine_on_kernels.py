"""Whole steps on the kernels."""

import pytest
import torch

from fastgman import Stats
from fastgman.engine.step import Engine
from fastgman.models.state import ADAM_MEAN, initial_state
from fastgman.ops import Ops
from fastgman.utils.devices import deterministic_mode
from tests.kernels.production import KERNELS
from tests.support.backends import check_replay, feed_of, stats_of
from tests.support.common import DEVICE, assert_near, small_spec, small_trainer, state_of

TINY = {"discriminators": 2, "batch_size": 1}


@pytest.mark.parametrize(
    "settings",
    [
        {"penalty": None, "ema": 0.05, "lam": "learned"},
        {"penalty": "gp", "objective": "wasserstein", "clip": 0.1, "slope": 0},
    ],
)
def test_the_engine_on_kernels_equals_the_engine_on_twins(settings):
    """The twins' engine equals the reference in float64, which the kernels lack.

    In float32 a last-digit difference in a weight can flip a ReLU, so both engines start each step from one state.
    """
    spec = small_spec(**TINY, **settings)
    state = initial_state(spec)
    weights = [name for name in state if ADAM_MEAN + name in state]
    for _ in range(2):
        with deterministic_mode(DEVICE):
            engines = [Engine(spec, feed_of(spec, DEVICE, ops), state, torch.float32, ops) for ops in (KERNELS, Ops())]
            for engine in engines:
                engine.step()
        for name, got, wanted in zip(Stats._fields, *map(stats_of, engines), strict=True):
            assert_near(got, wanted, 1e-5, name, floor=1e-7)
        got, wanted = (engine.state() for engine in engines)
        for name in state.keys() - weights:
            if not name.startswith("average"):
                assert_near(got[name], wanted[name], 1e-4, name, floor=1e-7 * name.startswith(ADAM_MEAN) + 1e-14)
        # Adam blows the rounding of a gradient near 0 up to a full step, so all weights are judged together.
        changes = [torch.cat([(each[name] - state[name]).flatten() for name in weights]) for each in (got, wanted)]
        assert_near(*changes, 1e-2, "the weights' changes")
        state = wanted


def test_the_engine_on_kernels_is_safe_to_replay():
    spec = small_spec(discriminators=1, batch_size=1, update="alternating", penalty=None)
    check_replay(spec, KERNELS, DEVICE, steps=2)


def test_the_triton_backend_runs_every_kernel_that_covers_its_call():
    settings = {"discriminators": 1, "batch_size": 1, "aggregate": "f-boost", "penalty": None, "precision": "fp32"}
    trainer, wanted = (small_trainer(backend=backend, **settings).fit(1) for backend in ("triton", "torch"))
    choices = {call.partition("(")[0]: found for call, found in trainer._plan.findings.items()}
    assert "no boosting" in choices.pop("loss").reason
    assert {found.choice for found in choices.values()} == {"kernel"}
    name = "adam_mean.generator.project.weight"
    assert_near(state_of(trainer)[name], state_of(wanted)[name], 1e-4)
