"""Choosing the graph's form. A graph's stand-in just runs its step, on simulated streams."""

import json
from unittest import mock

import pytest
import torch

from fastgman.engine import graph
from fastgman.engine.dispatch import branching
from fastgman.engine.dispatch.branching import BRANCHES, ONE_STREAM, PRIORITY, BranchedStep, without_branches
from tests.support.common import DEVICE, assert_equal_states, small_trainer, state_of
from tests.support.streams import simulated_streams

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="tests/gpu does this with real graphs")


class Graphs:
    def __init__(self):
        self.times = {ONE_STREAM: 3.0, BRANCHES: 2.0, PRIORITY: 1.0}
        self.captured, self.replayed, self.timed = [], [], []
        self.when_captured = self.when_replayed = lambda form: None

    def capture(self, step):
        form = (PRIORITY if step._priority else BRANCHES) if isinstance(step, BranchedStep) else ONE_STREAM
        self.captured.append(form)
        step()
        self.when_captured(form)

        def replay():
            self.replayed.append(form)
            step()
            self.when_replayed(form)

        replay.form = form
        return replay

    def time(self, replay, plan):
        self.timed.append(replay.form)
        return self.times[replay.form]


@pytest.fixture
def graphs(kernels, monkeypatch):
    graphs = Graphs()
    monkeypatch.setattr(graph, "can_capture", lambda device: True)
    monkeypatch.setattr(graph, "capture", graphs.capture)
    monkeypatch.setattr(branching, "_microseconds_of", graphs.time)
    monkeypatch.setattr(branching, "_CHECKED_STEPS", 1)
    with simulated_streams():
        yield graphs


def new_trainer(**settings):
    trainer = small_trainer(precision="fp32", **settings)
    trainer._plan.may_branch = True
    return trainer


def form_of(trainer, graphs):
    """The form that two steps run in. Trying the forms must leave no trace in the state."""
    trainer.fit(2)
    assert graphs.replayed[-2:] == [trainer._plan.graph_finding.choice] * 2
    form = graphs.replayed[-1]
    graphs.when_replayed = lambda form: None
    with mock.patch.object(graph, "can_capture", return_value=False):
        assert_equal_states(state_of(trainer), state_of(small_trainer(backend="torch", precision="fp32").fit(2)))
    return form


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fastest", [ONE_STREAM, BRANCHES, PRIORITY])
def test_the_fastest_form_runs_and_the_plan_keeps_it(graphs, fastest):
    graphs.times[fastest] = 0.5
    trainer = new_trainer()
    assert form_of(trainer, graphs) == fastest
    kept = [each for key, each in json.loads(trainer._plan.cache.path.read_bytes()).items() if key.startswith("graph")]
    assert [(each["choice"], each["microseconds"]) for each in kept] == [(fastest, graphs.times)]

    graphs.captured, graphs.timed = [], []
    new_trainer(seed=3).step()
    assert (set(graphs.captured), graphs.timed, graphs.replayed[-1]) == ({ONE_STREAM, fastest}, [], fastest)


def test_another_kind_of_step_is_timed_afresh(graphs):
    new_trainer().step()
    graphs.times[BRANCHES] = 0.5
    new_trainer(update="alternating").step()
    assert graphs.replayed[-1] == BRANCHES


@pytest.mark.parametrize("cached", [False, True])
def test_branches_that_change_one_bit_are_named_and_not_used(graphs, cached):
    if cached:
        new_trainer().step()
    trainer = new_trainer()
    last_weight = trainer._backend._flat.weights[-1:].view(torch.int32)
    graphs.when_replayed = lambda form: form == PRIORITY and last_weight.bitwise_xor_(1)
    with pytest.warns(RuntimeWarning, match="without branches.*bits differ") as caught:
        assert form_of(trainer, graphs) == ONE_STREAM
    assert len(caught) == 1


@pytest.mark.parametrize("error", [graph.CaptureError("its capture failed"), torch.OutOfMemoryError("out of memory")])
def test_branches_that_cannot_be_captured_leave_the_graph_on_one_stream(graphs, error):
    graphs.when_captured = lambda form: form == ONE_STREAM or mock.Mock(side_effect=error)()
    with pytest.warns(RuntimeWarning, match=f"without branches.*{error}"):
        assert form_of(new_trainer(), graphs) == ONE_STREAM


@pytest.mark.filterwarnings("error")
def test_a_step_that_does_not_repeat_its_bits_gets_no_branches(graphs):
    trainer = new_trainer()
    graphs.when_replayed = lambda form: trainer._backend._flat.weights.add_(len(graphs.replayed))
    trainer.step()
    assert graphs.captured == [ONE_STREAM]
    assert "does not repeat" in trainer._plan.graph_finding.reason


def test_the_slowest_rank_decides_and_a_fault_on_any_rank_counts(graphs):
    trainer = new_trainer()
    trainer._plan.of_all_ranks = lambda ours: [ours, ours | {PRIORITY: 9.0} if isinstance(ours, dict) else ours]
    assert form_of(trainer, graphs) == BRANCHES

    # The other rank has no cached finding, finds one stream repeatable, and then fails to capture.
    trainer, answers = new_trainer(), iter([None, None, "out of memory"])
    trainer._plan.of_all_ranks = lambda ours: [ours, ours if ours == "kernel" else next(answers)]
    with pytest.warns(RuntimeWarning, match="out of memory"):
        assert form_of(trainer, graphs) == ONE_STREAM


def test_runs_side_by_side_get_no_branches(graphs):
    with without_branches():
        new_trainer().step()
    assert graphs.captured == [ONE_STREAM]
