"""The plan: trying each kernel, choosing, remembering, and falling back. Stand-ins play the kernels and the clock."""

import json
import shutil
import warnings
from functools import partial
from unittest import mock

import pytest
import torch

from fastgman import RunError, SettingError
from fastgman.cli import main
from fastgman.engine.dispatch import availability, plan, trials
from fastgman.ops import NoKernelError, Ops
from fastgman.ops.activations import Activation
from fastgman.runs.checkpoint import read_checkpoint
from tests.support.common import DEVICE, assert_equal_states, small_trainer, state_of

TWINS, GPU = Ops(), torch.device("cuda", 0)


class Kernels:
    """Each is its twin unless it is `replaced`, and is the faster unless it is `slow`."""

    def __init__(self):
        self.replaced, self.slow, self.trials = {}, set(), 0

    def load(self, name):
        kernel = partial(self.replaced.get(name, getattr(TWINS, name)))
        kernel.name = name
        return kernel

    def time(self, op):
        self.trials += 1
        return 2.0 if not hasattr(op, "name") else 3.0 if op.name in self.slow else 1.0


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    kernels = Kernels()
    monkeypatch.setenv("FASTGMAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(plan, "load_kernel", kernels.load)
    monkeypatch.setattr(trials.Trial, "microseconds_of", lambda trial, op: kernels.time(op))
    monkeypatch.setattr(
        "fastgman.training.trainer.plan_for",
        lambda backend, device: None if backend == "torch" else plan.Plan(device, backend == "triton"),
    )
    return kernels


def on_twins(trainer):
    return {call.partition("(")[0] for call, found in trainer._plan.findings.items() if found.choice != "kernel"}


def idle(*args):
    """As Adam, it leaves the weights within 1e-3 of right."""


def unbuilt(*args):
    raise RuntimeError("out of resource: shared memory")


def without_bias(hi_res, weight, out, bias, gate):
    """Right at a first step, where every bias is 0."""
    TWINS.conv(hi_res, weight, out, None, gate)


def one_wrong_element(*args):
    TWINS.conv_transpose(*args)
    args[2][0, 0, 0, 0, 0, 0] += 100


def racing(*args):
    TWINS.weight_gradient(*args)
    args[2].mul_(1 + 1e-5 * torch.rand(()))


def stuck_counter(*args):
    TWINS.adam(*args)
    args[6].sub_(1)


@pytest.fixture(
    params=[
        ("adam", idle, "differs from its twin"),
        ("adam", stuck_counter, "integers differ"),
        ("loss", unbuilt, "out of resource"),
        ("conv", without_bias, "differs from its twin"),
        ("conv_transpose", one_wrong_element, "differs from its twin"),
        ("weight_gradient", racing, "two runs of it differ"),
    ],
    ids=lambda fault: fault[1].__name__,
)
def fault(request, kernels):
    name, kernels.replaced[request.param[0]], symptom = request.param
    return f"kernel {name} cannot be used: .*{symptom}"


def test_a_trial_in_bf16_tells_a_missing_bias_from_rounding_in_a_wide_layer():
    shapes = (1, 2, 8, 8, 8, 128), (1, 64, 4, 4, 128), (1, 2, 4, 4, 8, 64), (1, 64)
    trial = trials.Trial(
        TWINS.conv, [*(torch.zeros(shape, device=DEVICE).bfloat16() for shape in shapes), Activation(0.2)]
    )
    assert 0 < trial.error_of(TWINS.conv) < 0.01
    with pytest.raises(ArithmeticError, match="differs"):
        trial.error_of(without_bias)


def test_ranks_agree_on_adam(kernels):
    trainer = small_trainer()
    trainer._plan.of_all_ranks = lambda choice: [choice, "twin"]
    assert on_twins(trainer.fit(1)) == {"adam"}


def test_a_faulty_kernel_stops_the_triton_backend(fault):
    trainer = small_trainer(backend="triton")
    with pytest.raises(RunError, match=fault):
        trainer.step()
    assert trainer.steps == 0


def test_auto_names_a_faulty_kernel_once_in_each_run_and_uses_its_twin(fault):
    wanted = small_trainer(backend="torch", precision="fp32").fit(3)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=fault) as caught:
            got = small_trainer(precision="fp32").fit(3)
        assert sum("kernel" in str(warning.message) for warning in caught) == 1
        assert_equal_states(state_of(got), state_of(wanted))


@pytest.mark.filterwarnings("error")
def test_the_faster_runs_and_a_second_run_needs_no_trial(kernels):
    kernels.slow = {"conv", "adam"}
    kernels.replaced["pack_inputs"] = mock.Mock(side_effect=NoKernelError("too large"))
    first = small_trainer().fit(2)
    assert on_twins(first) == {"conv", "adam", "pack_inputs"}
    assert {found.reason for found in first._plan.findings.values()} == {
        None, "the kernel is slower", "the kernel does not cover this: too large"
    }  # fmt: skip
    kernels.slow, kernels.trials = set(), 0
    assert on_twins(small_trainer(seed=5, lr=0.1).fit(2)) == {"conv", "adam", "pack_inputs"}
    assert kernels.trials == 0
    assert on_twins(small_trainer(batch_size=2, width=32).fit(1)) == {"pack_inputs"}


def test_the_looped_twin_competes(kernels):
    kernels.time = lambda op: 0.5 if getattr(op, "keywords", None) else 1.0
    trainer = small_trainer(precision="fp32")
    trainer._plan._may_loop = True
    looped = {call for call, found in trainer.fit(1)._plan.findings.items() if found.choice == "looped twin"}
    assert {call.partition("(")[0] for call in looped} == {"conv", "conv_transpose", "weight_gradient"}
    wanted = small_trainer(backend="torch", precision="fp32").fit(1)
    torch.testing.assert_close(trainer.step().values, wanted.step().values)


@pytest.mark.parametrize("contents", ["", "[1]", '{"conv": 3}', None])
def test_a_damaged_or_unwritable_cache_only_costs_time(kernels, contents, tmp_path):
    if contents is None:
        (tmp_path / "cache").write_text("a file where the folder should be")
    else:
        small_trainer().fit(1)._plan.cache.path.write_text(contents)
    assert on_twins(small_trainer().fit(1)) == set()


def test_a_resumed_run_follows_the_plan_in_its_checkpoint(kernels, tmp_path):
    kernels.slow = {"conv"}
    small_trainer(tmp_path / "run").fit(1)
    recorded = read_checkpoint(tmp_path / "run/checkpoint.safetensors").plan["choices"]
    assert {call.partition("(")[0] for call, choice in recorded.items() if choice == "twin"} == {"conv"}
    shutil.rmtree(tmp_path / "cache")
    kernels.slow = {"adam"}
    assert on_twins(small_trainer(tmp_path / "run").fit(2)) == {"conv"}
    assert on_twins(small_trainer().fit(1)) == {"adam"}


def test_a_recorded_kernel_that_has_gone_wrong_is_not_followed(kernels, tmp_path):
    small_trainer(tmp_path / "run").fit(1)
    shutil.rmtree(tmp_path / "cache")
    kernels.replaced["adam"] = idle
    with pytest.warns(RuntimeWarning, match="kernel adam"):
        assert on_twins(small_trainer(tmp_path / "run").fit(2)) == {"adam"}


@pytest.mark.parametrize(
    ("capability", "has_triton", "cause"),
    [((7, 5), True, "this one has 7.5"), ((9, 0), True, "needs a C compiler"), ((9, 0), False, "not installed")],
)
def test_without_kernels_a_card_trains_after_one_message(capability, has_triton, cause, monkeypatch, tmp_path):
    monkeypatch.setenv("FASTGMAN_CACHE", str(tmp_path))
    with (
        mock.patch.multiple(torch.cuda, get_device_capability=lambda _: capability, device=mock.MagicMock()),
        mock.patch.multiple(availability, find_spec=lambda _: has_triton or None, load_kernel=unbuilt),
    ):
        unsupported_reason = availability.why_no_kernels.__wrapped__(GPU)
    monkeypatch.setattr(plan, "obstacle_to_kernels", lambda _: unsupported_reason)
    monkeypatch.setattr(plan, "interprets", lambda: False)
    monkeypatch.setattr(plan, "load_kernel", unbuilt)
    monkeypatch.setattr(plan, "Plan", lambda _, *args, real=plan.Plan: real(DEVICE, *args))
    monkeypatch.setattr("fastgman.training.trainer.plan_for", lambda backend, _: plan.plan_for(backend, GPU))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert small_trainer().fit(2).steps == 2
    assert [cause in str(warning.message) for warning in caught] == [True]
    with pytest.raises(SettingError, match=cause):
        small_trainer(backend="triton")


def test_doctor_explains_each_op(kernels, monkeypatch, capsys):
    command = ["doctor", "--width", "16", "--batch-size", "2", "--dropout", "0.2", "--channels", "3"]
    monkeypatch.setattr("fastgman.cli.doctor.why_no_kernels", lambda device: None)
    kernels.slow, kernels.replaced["adam"] = {"conv"}, idle
    assert main(command) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert {"device", "versions", "precision", *plan.OPS} <= lines.keys()
    assert torch.__version__.partition("+")[0] in lines["versions"]
    assert lines["conv"].endswith("the kernel is slower")
    assert "differs from its twin" in lines["adam"]
    assert lines["pack_inputs"].split()[2:5] == ["kernel", "1.0", "2.0"]


@pytest.mark.skipif(DEVICE.type == "cuda", reason="is about a machine with no GPU")
def test_doctor_times_the_twins_on_a_cpu(capsys):
    assert main(["doctor", "--width", "16", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert "need a CUDA device" in report["obstacle"]
    assert all(found["microseconds"]["twin"] > 0 for found in report["ops"].values())
