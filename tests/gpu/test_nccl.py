"""Collectives inside the graph. One GPU is enough: a lone rank is told that it is the first of two."""

import gc

import pytest
from torch import distributed as dist

from fastgman.distributed.ranks import Ranks
from fastgman.engine.dispatch.plan import plan_for
from fastgman.engine.step import Engine
from fastgman.ops import Ops
from tests.support.backends import check_replay
from tests.support.common import DEVICE, small_spec

pytestmark = pytest.mark.gpu


def test_a_step_with_all_reduces_is_captured_with_and_without_branches(tmp_path):
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    check_replay(small_spec(), Ops(), DEVICE, lambda *args: Engine(*args, Ranks(0, 2)))
    plan = plan_for("auto", DEVICE)
    check_replay(small_spec(update="alternating"), plan.ops, DEVICE, lambda *args: Engine(*args, Ranks(0, 2)))
    assert len(plan.graph_finding.microseconds) == 3, plan.graph_finding.reason
    gc.collect()
    dist.destroy_process_group()
