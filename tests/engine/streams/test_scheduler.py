"""The step on several streams, checked without a GPU: no race, no early free, and the branches that are meant."""

import gc
import weakref
from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastgman.distributed.ranks import ALONE, Ranks
from fastgman.engine.dispatch import branching
from fastgman.engine.dispatch.implementations import TWINS
from fastgman.engine.dispatch.plan import Plan
from fastgman.engine.streams import dependencies, scheduler
from fastgman.ops.access import Access
from fastgman.utils.devices import CPU
from tests.support.common import small_spec
from tests.support.strategies import specs
from tests.support.streams import Stream, Watcher, simulated_streams, watched_step


def calls_of(watcher, name):
    return [call for call in watcher.calls if call.label == name]


@settings(max_examples=8)
@given(specs())
def test_any_step_is_free_of_races(spec):
    assert watched_step(spec).faults() == []


KINDS = {
    "simultaneous": {},
    "alternating": {"update": "alternating"},
    "critic steps": {"critic_steps": 2, "objective": "wasserstein", "penalty": "gp", "dropout": None},
    "boosting": {"aggregate": "f-boost", "split_batch": False},
    "families": {"diverse": True, "penalty": "r1+r2", "discriminators": 5},
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_update_is_free_of_races_and_keeps_its_collectives_in_one_order(kind):
    def all_reduce(tensor):
        tensor.mul_(2)
        collectives.extend(Watcher.current.calls[-1:])  # none in a warm-up

    collectives = []
    with mock.patch("fastgman.distributed.ranks._sum_", all_reduce):
        assert watched_step(small_spec(**KINDS[kind]), Ranks(1, 2)).faults() == []
    assert len(collectives) > 1
    assert all(earlier.precedes(later.clock) for earlier, later in pairwise(collectives))


@pytest.mark.parametrize("ranks", [ALONE, Ranks(0, 2)])
def test_the_generators_path_has_priority_and_waits_for_no_other_work(ranks):
    with mock.patch("fastgman.distributed.ranks._sum_", lambda tensor: tensor.mul_(2)):
        watcher = watched_step(small_spec(diverse=True, discriminators=5, penalty="r1"), ranks)

    def side_by_side(one, other):
        return all(a.overlaps(b) for a in calls_of(watcher, one) for b in calls_of(watcher, other))

    def priorities(name):
        return {call.stream.priority for call in calls_of(watcher, name)}

    assert all(side_by_side(name, "transpose_norm") for name in ("gather", "dropout_masks"))
    assert side_by_side("loss", "conv_transpose")
    assert side_by_side("penalty", "conv_norm_backward")
    last = calls_of(watcher, "project_gradient")[-1]
    assert all(last.overlaps(call) for call in calls_of(watcher, "weight_gradient"))
    heads = {call.stream: call for call in calls_of(watcher, "linear_head")}.values()
    assert len(heads) == len(small_spec(diverse=True, discriminators=5).families) > 1
    assert all(a is b or a.overlaps(b) for a in heads for b in heads)
    others = priorities("gather") | priorities("dropout_masks") | priorities("weight_gradient")
    assert max(priorities("transpose_norm") | priorities("conv_norm_backward")) < min(others)
    if ranks is ALONE:
        assert calls_of(watcher, "adam")[0].overlaps(last)


@pytest.mark.parametrize(
    ("task", "awaited"),
    [("conv", "dropout_masks"), ("tanh_backward", "loss"), ("adam", "weight_gradient"), ("adam", "conv_transpose")],
)
def test_the_check_finds_a_planted_missing_wait(task, awaited):
    def run(self, name, function, reads, writes, needs, lane, run=scheduler.Scheduler._run):
        kept = {need for need in needs if (name, self._tasks[need].name) != (task, awaited)}
        return run(self, name, function, reads, writes, kept, lane)

    planted = mock.patch.object(scheduler.Scheduler, "_run", run)
    assert f"{task} races with {awaited}" in watched_step(small_spec(penalty=None), during=planted).faults()


def test_the_check_finds_a_planted_missing_join():
    planted = mock.patch.object(Stream, "wait_stream")
    assert "adam is not joined" in watched_step(small_spec(), during=planted).faults()


@pytest.mark.parametrize(
    ("name", "declare", "symptom"),
    [
        ("dropout_masks", lambda pairs: [(t, Access.READ) for t, _ in pairs], "conv races with dropout_masks"),
        ("conv_norm_backward", lambda pairs: pairs[1:], "conv_norm_backward races with tanh_backward"),
    ],
    ids=["a write declared as a read", "a read left out"],
)
def test_the_check_finds_a_planted_wrong_declaration(name, declare, symptom):
    def accesses(twin, args, declared=branching.accesses):
        return (declare if twin is TWINS[name] else list)(list(declared(twin, args)))

    with mock.patch.object(branching, "accesses", accesses):
        assert symptom in watched_step(small_spec()).faults()


def on_streams(step):
    with simulated_streams() as cuda:
        ours = scheduler.Scheduler(set(), False)
        with Watcher(cuda) as watcher, ours.forked():
            step(ours)
    return watcher.faults()


def test_the_check_finds_a_planted_early_free():
    def step(ours):
        made = ours.task("make", lambda: [torch.ones(3)], [], [], "one")
        ours.task("use", made[0].sum, made, [], "other")
        made.clear()

    assert on_streams(step) == []
    with mock.patch.object(dependencies._Region, "storage", property(lambda _: shared, lambda *_: None), create=True):
        shared = torch.ones(1).untyped_storage()
        assert on_streams(step) == ["a buffer is freed while aten.sum.default may still use it"]


def test_a_steps_tensors_are_freed_as_it_ends_without_the_garbage_collector():
    """A capture turns the collector off, and would otherwise hold the memory of its warm-ups too."""
    plan, done, made = Plan(CPU), torch.zeros(()), []

    def step():
        made.append(weakref.ref(plan.ops.task(lambda: torch.ones(3), [], [done]).untyped_storage()))

    gc.disable()
    try:
        with simulated_streams():
            branching.BranchedStep(plan, step, done, priority=False)()
        assert made[0]() is None
    finally:
        gc.enable()


def test_an_error_leaves_no_branch_open():
    def step(ours):
        torch.ones(3)
        ours.task("fail", lambda: torch.ones(3)[7], [], [])

    with simulated_streams() as cuda:
        ours = scheduler.Scheduler(set(), False)
        with Watcher(cuda) as watcher, pytest.raises(IndexError), ours.forked():
            step(ours)
    assert (len(watcher.calls), watcher.faults(), cuda.current) == (2, [], cuda.origin)


def test_autograd_outside_a_task_is_refused():
    weight = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="must be in a task"):
        on_streams(lambda _: weight * 2)


@settings(max_examples=50)
@given(st.data())
def test_views_conflict_exactly_where_they_share_a_byte(data):
    def view_of(buffer):
        shaped = buffer.view(data.draw(st.sampled_from([torch.uint8, torch.int16, torch.int32]))).view(4, 3, -1)
        return shaped[tuple(data.draw(st.slices(size).filter(lambda s: (s.step or 1) > 0)) for size in shaped.shape)]

    buffer = torch.zeros(4 * 3 * 8, dtype=torch.uint8)
    written, read = view_of(buffer), view_of(buffer)
    uses = dependencies.Dependencies()
    uses.add(7, [], [written])
    written.fill_(255 if written.dtype == torch.uint8 else -1)
    assert uses.conflicts([read], []) == ({7} if read.any() else set())
