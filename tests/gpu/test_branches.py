"""Real graphs with branches, the first step, and tuning."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch

import fastgman
from bench.workloads import WORKLOADS, images_for
from fastgman import Config, Trainer
from fastgman.cli import main
from fastgman.engine import graph
from fastgman.engine.dispatch import branching
from fastgman.engine.dispatch.branching import BRANCHES, ONE_STREAM, PRIORITY, without_branches
from fastgman.engine.dispatch.plan_cache import Finding
from fastgman.engine.streams.scheduler import Scheduler
from tests.engine.custom.zoo import LATENT, ZOO
from tests.support.common import ROOT, SMALL, assert_equal_states, noise_images, small_trainer, state_of

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:the step.* runs without")]


@pytest.fixture(autouse=True)
def _an_empty_plan(monkeypatch, tmp_path):
    monkeypatch.setenv("FASTGMAN_CACHE", str(tmp_path / "cache"))


def check_both_forms(new_trainer, steps=100):
    """Each form, forced whatever its time, gives one stream's bits for far longer than the plan checks."""
    with without_branches():
        wanted = state_of(new_trainer().fit(steps))
    for form in (BRANCHES, PRIORITY):
        trainer = new_trainer()
        cache = trainer._plan.cache
        cache.findings = {key: found for key, found in cache.findings.items() if not key.startswith("graph")}
        with mock.patch.object(branching, "_fastest", return_value=Finding(form, {})):
            assert_equal_states(state_of(trainer.fit(steps)), wanted)
        assert trainer._plan.graph_finding.choice == form


@pytest.mark.parametrize("workload", ["mnist-diverse", "default", "wgan-gp", "photos"])
def test_branches_give_one_streams_bits(workload):
    spec = WORKLOADS[workload]
    check_both_forms(lambda: Trainer(images_for(spec, 500), spec.config, progress=False))


@pytest.mark.parametrize("settings", [{"update": "alternating"}, {"aggregate": "f-boost", "split_batch": False}])
def test_so_do_other_updates(settings):
    check_both_forms(lambda: small_trainer(**settings))


@pytest.mark.parametrize("name", ["DCGAN", "spectral norm as a hook", "hand-written norms", "noise and blur"])
def test_so_do_own_networks(name):
    def new_trainer():
        torch.manual_seed(0)
        generator, discriminators = ZOO[name]()
        config = Config(latent_dim=LATENT, batch_size=4, penalty="r1")
        own = {"generator": generator, "discriminators": [*discriminators, *ZOO[name]()[1]]}
        return Trainer(noise_images(channels=3), config, progress=False, **own)

    check_both_forms(new_trainer, steps=20)


def test_a_missing_wait_is_caught_on_first_use():
    def late_loss(self, name, function, reads, writes, needs, lane, run=Scheduler._run):
        def late():
            torch.cuda._sleep(10**7)
            return function()

        kept = {need for need in needs if self._tasks[need].name != "loss"}
        return run(self, name, late if name == "loss" else function, reads, writes, kept, lane)

    with mock.patch.object(Scheduler, "_run", late_loss), pytest.warns(RuntimeWarning, match="bits differ"):
        got = small_trainer().fit(5)
    assert got._plan.graph_finding.choice == ONE_STREAM
    assert_equal_states(state_of(got), state_of(small_trainer().fit(5)))


def test_random_numbers_can_be_drawn_after_a_capture_that_fails():
    """In a process of its own, since torch's allocator never learns that such a capture has ended."""
    program = "from tests.gpu.test_branches import draw_after_a_failed_capture as check; check()"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def draw_after_a_failed_capture():
    def step():
        torch.rand(3, device="cuda")
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()

    with pytest.raises(graph.CaptureError):
        graph.capture(step)
    assert torch.rand(100, device="cuda").unique().numel() > 1


def test_runs_side_by_side_in_a_sweep_have_no_branches(tmp_path):
    with mock.patch.object(branching, "BranchedStep", side_effect=AssertionError("it branches")):
        fastgman.sweep(noise_images(), {"small": Config(**SMALL)}, tmp_path, steps=5, seeds=2, progress=False)


def test_a_tuned_run_resumes_bit_for_bit_without_the_cache(tmp_path, monkeypatch, capsys):
    settings = {"width": 16, "batch_size": 4, "image_size": 16, "discriminators": 2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    assert main(["doctor", "--tune", "--json", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert max(len(found["microseconds"]) for found in report["ops"].values()) > 5
    assert not [why for found in report["ops"].values() for why in found["rejected"].values() if "differ" in why]

    def new_trainer(out):
        return Trainer(noise_images(), Config(**settings), out, progress=False)

    first = new_trainer(tmp_path / "run").fit(5)
    monkeypatch.setenv("FASTGMAN_CACHE", str(tmp_path / "another cache"))
    resumed = new_trainer(tmp_path / "run")
    for _ in range(5):
        first.step()
        resumed.step()
    assert_equal_states(state_of(resumed), state_of(first))
