"""Whether the step can be a CUDA graph, checked without a GPU."""

import pytest
import torch

from fastgman.engine.step import Engine
from tests.support.backends import check_replay_safety
from tests.support.common import assert_equal_states, seeded, small_spec, small_trainer, state_of
from tests.support.replay import recorded_graphs


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu does this with real graphs")
def test_own_batches_reach_a_captured_step():
    def run():
        trainer, source = small_trainer(), seeded()
        for own_real, own_latents in [(1, 1), (0, 0), (1, 0), (1, 1), (0, 1), (0, 0), (1, 0)]:
            real, latents = torch.rand(12, 1, 16, 16, generator=source), torch.rand(12, 8, generator=source)
            trainer.step(real if own_real else None, latents if own_latents else None)
        return state_of(trainer)

    with recorded_graphs():
        replayed = run()
    assert_equal_states(replayed, run())


def reads_a_value(engine):
    engine._flat.weights.mul_(1 + 1e-3 * engine._flat.stats[0].item())


def copies_to_the_host(engine):
    engine.seen = engine._flat.stats.cpu()


def copies_from_the_host(engine):
    engine._flat.weights.mul_(torch.tensor([0.999], device=engine._flat.stats.device))


def selects_by_mask(engine):
    engine.seen = engine._flat.stats[engine._flat.stats.isfinite()]


def counts_in_python(engine):
    engine.calls = getattr(engine, "calls", 0) + 1
    engine._flat.weights.mul_(1 - 1e-3 * engine.calls)


def rebinds_a_tensor(engine):
    engine._flat.square = engine._flat.square * 0.5


def carries_unlisted_state(engine):
    engine.total = getattr(engine, "total", torch.zeros_like(engine._flat.stats[0])).add_(1e-3)
    engine._flat.weights.mul_(1 - engine.total)


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (reads_a_value, "reads a value on the host"),
        (copies_to_the_host, "meta tensor"),
        (copies_from_the_host, "copies a value from the host"),
        (selects_by_mask, "nonzero|data-independent"),
        (counts_in_python, "differs"),
        (rebinds_a_tensor, "differs"),
        (carries_unlisted_state, "differs"),
    ],
)
def test_the_check_fails_on_a_planted_fault(fault, symptom):
    class Faulty(Engine):
        def _step(self, *inputs):
            super()._step(*inputs)
            fault(self)

    with pytest.raises((AssertionError, NotImplementedError), match=symptom):
        check_replay_safety(small_spec(), Faulty)
