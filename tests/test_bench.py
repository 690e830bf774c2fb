"""The benchmarks' rivals do the same update as the reference, and the GPU check keeps its promises."""

import json
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from bench import gpu_check, parity, tables
from bench.flavours import BANKS, EAGER, Flavour, flavours, rivals
from bench.measurements import Measurements
from bench.provenance import code_hash
from bench.stock import rival, translated
from bench.stock_banks import Streams
from bench.workloads import EVERY_WORKLOAD, images_for
from fastgman.config.presets import PRESETS
from fastgman.utils.devices import has_bf16
from tests.support.common import ROOT, small_spec

CPU = torch.device("cpu")
WORKLOADS = {
    "gman": small_spec(discriminators=5, diverse=True, width=32, penalty=None),
    "photos": small_spec(penalty="r1", penalty_weight=9, split_batch=False, augment="translation"),
    "wgan-gp": small_spec(**PRESETS["wgan-gp"]),
}
FLAVOURS = [EAGER, *(Flavour(bank, fast and has_bf16(CPU), fast, False) for bank in BANKS for fast in (False, True))]


def check(stock, built_for, workload):
    tolerance = parity.ROUNDED if stock.flavour.bf16 else parity.EXACT
    parity.check(parity.stock_gradients(stock, built_for), parity.without_draws(workload), CPU, tolerance)


@pytest.mark.parametrize("flavour", FLAVOURS, ids=lambda flavour: flavour.name)
@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=list(WORKLOADS))
def test_a_rival_computes_the_references_gradients(flavour, workload):
    stock = rival(workload, images_for(workload), flavour, CPU)
    check(stock, workload, workload)
    assert stock.reach.tolist() == [2, 2]  # The check has put it back.
    filters = {weight: weight.clone() for weight in stock.bank.parameters() if weight.dim() == 4}
    stock.step()
    assert not any(torch.equal(now, before) for now, before in filters.items())


def test_a_rival_that_does_something_else_is_refused():
    other = small_spec(discriminators=5, diverse=True, width=32, penalty=None, epsilon=0.05)
    with pytest.raises(AssertionError, match="away from the reference"):
        check(rival(other, images_for(other), EAGER, CPU), other, WORKLOADS["gman"])


def test_a_rivals_translation_draws_every_shift_for_each_discriminator():
    images = torch.zeros(1, 400, 1, 8, 8)
    images[..., 4, 4] = 1
    places = translated(images.expand(2, -1, -1, -1, -1), torch.tensor([1, 2])).flatten(2).argmax(2)
    assert set(places[0].tolist()) == {8 * row + column for row in range(3, 6) for column in range(2, 7)}
    assert (places[0] != places[1]).float().mean() > 0.8


def test_every_stream_of_the_rival_forks_before_its_pass_and_joins_after_all(monkeypatch):
    events, running = [], []

    class Stream:
        def wait_stream(self, other):
            events.append((self, other))

    @contextmanager
    def on(stream):
        running.append(stream)
        yield

    caller = Stream()
    runtime = SimpleNamespace(Stream=Stream, stream=on, current_stream=lambda: caller)
    monkeypatch.setattr(torch, "get_device_module", lambda device: runtime)

    def run(member, images):
        assert events[-1] == (running[-1], caller)
        return (member(images),)

    Streams([nn.Identity()] * 3, CPU).side_by_side([(run, torch.zeros(3, 4))] * 2)
    assert len(set(running)) == 6
    assert events[6:] == [(caller, stream) for stream in running]


def test_every_workload_has_rivals_and_own_modules_are_not_stacked():
    assert all(rivals(workload, CPU) for workload in EVERY_WORKLOAD)
    assert {flavour.bank for flavour in rivals("own", CPU)} == {"loop"}
    assert set(rivals("mnist", CPU)) <= set(flavours(CPU).values())


def test_a_results_file_keeps_only_what_the_same_code_measured(tmp_path):
    path = tmp_path / "results.json"
    for contender, ms in (("fastgman", 9), ("eager", 8), ("loop-fp32-nhwc", 6), ("one-backward", 1), ("fastgman", 2)):
        Measurements(path).add_times("mnist", contender, [ms, ms, 100])
    assert tables.steps(json.loads(path.read_text()))[1:] == [["`mnist`", "2", "loop-fp32-nhwc", "6", "3.0×"]]
    path.write_text(path.read_text().replace(code_hash(), "other code"))
    assert Measurements(path).results["steps"] == []


def test_without_a_gpu_the_check_says_so_and_fails(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(tmp_path)])
    assert gpu_check.main() == 1
    assert "needs a CUDA GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_every_stage_names_files_that_exist():
    words = [word.removeprefix("--ignore=") for stage in gpu_check.stages(CPU).values() for word in stage.arguments]
    paths = [word for word in words if word.startswith(("tests/", "bench/"))]
    assert len(paths) > 10
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_stages_share_out_their_tests_and_carry_on_past_failures(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # as on a machine without pytest-xdist
    results, file = tmp_path / "results.json", tmp_path / "test_stages.py"
    file.write_text(
        "def test_a_fails(): assert 1 == 2\n"
        "def test_a_passes(): pass\n"
        "def test_a_passes_too(): pass\n"
        f"def test_b_sees_earlier_results(): assert 'failed' in open({str(results)!r}).read()\n"
        "def test_c_hangs(): __import__('time').sleep(99)\n"
    )
    stages = {name: gpu_check.Tests([str(file), "-k", f"test_{name}_"]) for name in "abcd"}
    assert not gpu_check.run_stages({name: stages[name] for name in "abd"}, results, seconds=60, processes=2)
    assert not gpu_check.run_stages({"c": stages["c"]}, results, seconds=0.5, processes=1)
    report = json.loads(results.read_text())
    statuses = {name: stage["status"] for name, stage in report["stages"].items()}
    assert statuses == {"a": "failed", "b": "passed", "d": "failed", "c": "timed out"}
    assert report["stages"]["a"]["summary"] == "1 failed, 2 passed"
    assert "assert 1 == 2" in report["stages"]["a"]["output"]
    assert report["code_hash"] == code_hash()
