"""The plan: trying each kernel, choosing, remembering, and falling back. Stand-ins play the kernels and the clock."""

import errno
import json
import shutil
import warnings
from itertools import cycle
from pathlib import Path
from unittest import mock

import pytest
import torch

import fastgman
from fastgman import RunError, SettingError
from fastgman.engine.dispatch import availability, plan, plan_cache, trials
from fastgman.engine.graph import CaptureError
from fastgman.ops import NoKernelError, Ops
from fastgman.ops.access import Dataset, Output
from fastgman.ops.activations import Activation
from fastgman.runs.checkpoint import read_checkpoint
from tests.support.common import DEVICE, assert_equal_states, small_trainer, state_of

TWINS, GPU = Ops(), torch.device("cuda", 0)
_JITTER = cycle([0, 1e-5])


def on_twins(trainer):
    return {call.partition("(")[0] for call, found in trainer._plan.findings.items() if "twin" in found.choice}


def choices_of(trainer, name):
    return {found.choice for call, found in trainer._plan.findings.items() if call.startswith(f"{name}(")}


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
    """A trial seeds the global generators, so they cannot stand for a race."""
    TWINS.weight_gradient(*args)
    args[2].mul_(1 + next(_JITTER))


def stuck_counter(*args):
    TWINS.adam(*args)
    args[-1].sub_(1)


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


def test_a_trial_makes_up_floats_keeps_integers_and_leaves_the_real_arguments_alone():
    seen = []

    def twin(renamed: Dataset, labels: torch.Tensor, out: Output):
        seen.append((renamed, labels.clone(), out.clone()))
        out.copy_(renamed[labels])

    data, labels, out = torch.arange(5.0), torch.tensor([4, 0, 2]), torch.zeros(3)
    assert trials.Trial(twin, (data, labels, out)).error_of(twin) == 0
    assert all(each[0] is data and each[1].equal(labels) and each[2].all() for each in seen)
    assert not out.any()


def test_a_trial_gives_a_registered_aggregate_the_runs_own_lam(kernels):
    seen = []

    def noting(losses, lam):
        seen.append(lam.detach().clone())
        return losses.mean() * lam

    fastgman.register_aggregate("noting", noting)
    trainer = small_trainer(aggregate="noting", schedule={"lam": [(0, 0.5), (9, 1)]})
    seen.clear()
    assert choices_of(trainer.fit(1), "loss") == {"kernel"}
    assert {float(lam) for lam in seen} == {0.5}


def test_a_schedule_that_starts_at_0_hides_no_fault(kernels):
    def ignoring_the_rate(spec, *args):
        TWINS.adam(spec._replace(lr=0.0), *args)

    kernels.replaced["adam"] = ignoring_the_rate
    trainer = small_trainer(schedule={"lr": [(0, 0), (9, 1e-3)], "discriminator_lr": [(0, 0), (9, 1e-3)]})
    with pytest.warns(RuntimeWarning, match="kernel adam cannot be used"):
        assert choices_of(trainer.fit(1), "adam") == {"twin"}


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


@pytest.mark.parametrize(("untimed", "runs"), [("kernel", "twin"), ("twin", "kernel")])
def test_a_failed_timing_is_named_in_each_run(kernels, untimed, runs):
    def time(op, timed=kernels.time):
        is_kernel = getattr(op, "args", None) == ("adam",)
        if is_kernel if untimed == "kernel" else op is TWINS.adam:
            raise CaptureError("its capture failed")
        return timed(op)

    kernels.time = time
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=f"the {untimed} of adam cannot be timed.*The {runs} runs") as caught:
            assert choices_of(small_trainer().fit(1), "adam") == {runs}
        assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_a_variant_runs_only_if_it_is_right_and_faster(kernels):
    kernels.variants, kernels.candidates = [[0.1, 9], [0.5, 0], [1.5, 0]], [[0.2, 0]]
    trainer = small_trainer().fit(1)
    assert choices_of(trainer, "conv") == {"kernel [0.5, 0]"}
    rejected = [found.rejected for found in trainer._plan.findings.values() if found.rejected]
    assert all("differs from its twin" in each["kernel [0.1, 9]"] for each in rejected)
    kernels.tiles_run.clear()
    trainer.step()
    assert kernels.tiles_run == [[0.5, 0]] * len(rejected)


def following(record):
    trainer = small_trainer()
    trainer._plan.follow(record)
    return trainer.fit(1)


def test_a_resumed_run_checks_and_keeps_a_tile_that_its_cache_lacks(kernels, tmp_path):
    kernels.variants = [[0.5, 0]]
    record = json.dumps(small_trainer().fit(1)._plan.record())
    shutil.rmtree(tmp_path / "cache")
    kernels.variants = []
    assert choices_of(following(json.loads(record)), "conv") == {"kernel [0.5, 0]"}
    with pytest.warns(RuntimeWarning, match="the checkpoint's tile for the kernel conv cannot be used"):
        assert choices_of(following(json.loads(record.replace("[0.5, 0]", "[0.5, 9]"))), "conv") == {"kernel"}


def test_a_plan_from_another_setting_is_dropped_with_one_message(kernels):
    old = {"setting": "0123456789abcdef", "choices": {"read_out(float32[3,4,4,16])": "kernel"}}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        new = following(old)._plan.record()
        following(new)
    assert ["chosen afresh" in str(warning.message) for warning in caught] == [True]
    assert not old["choices"].keys() & new["choices"].keys()


def test_an_edit_to_any_source_file_changes_the_setting(tmp_path, monkeypatch):
    package = tmp_path / "fastgman"
    shutil.copytree(Path(fastgman.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__", "*.npz"))
    (package / "kernels").rename(tmp_path / "kernels")
    (package / "kernels").symlink_to(tmp_path / "kernels")
    monkeypatch.setattr(plan_cache, "_PACKAGE", package)
    monkeypatch.setattr(plan_cache, "_digest_of_sources", plan_cache._digest_of_sources.__wrapped__)
    settings = [plan_cache.setting_of(DEVICE)]
    for name in ("method/objectives.py", "kernels/conv.py", "ops/cpu/chunks.py", "models/moved_here.py"):
        with (package / name).open("a") as source:
            source.write("EDITED = True")
        settings.append(plan_cache.setting_of(DEVICE))
    assert len(set(settings)) == len(settings)
    assert plan_cache.setting_of(DEVICE) == settings[-1]


def test_a_disk_without_flock_keeps_a_plan_which_a_later_run_reads_once(kernels):
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "no locks available")):
        small_trainer().fit(1)
    kernels.trials = 0
    with mock.patch.object(plan_cache.json, "loads", wraps=json.loads) as loads:
        small_trainer().fit(2)
    assert (kernels.trials, loads.call_count) == (0, 1)


def test_inside_a_callers_capture_a_new_call_runs_its_twin_untried(kernels):
    ours, args = plan.Plan(DEVICE), (1, torch.zeros((), dtype=torch.int64, device=DEVICE), (3,))
    with mock.patch.object(plan, "is_capturing", return_value=True):
        assert ours.choose("uniform", args) is TWINS.uniform
    assert kernels.trials == 0
    with torch.inference_mode():
        kernel = ours.choose("uniform", args)
    with mock.patch.object(plan, "is_capturing", return_value=True):
        assert ours.choose("uniform", args) is kernel is not TWINS.uniform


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
    record = small_trainer().fit(1)._plan.record()
    shutil.rmtree(tmp_path / "cache")
    kernels.replaced["adam"] = idle
    with pytest.warns(RuntimeWarning, match="kernel adam"):
        assert on_twins(following(record)) == {"adam"}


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
    monkeypatch.setattr(plan, "why_no_kernels", lambda _: unsupported_reason)
    monkeypatch.setattr(plan, "interprets", lambda: False)
    monkeypatch.setattr(availability, "load_kernel", unbuilt)
    monkeypatch.setattr(plan, "Plan", lambda _, *args, real=plan.Plan, **options: real(DEVICE, *args, **options))
    monkeypatch.setattr("fastgman.training.trainer.plan_for", lambda backend, *_: plan.plan_for(backend, GPU))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert small_trainer().fit(2).steps == 2
    assert [cause in str(warning.message) for warning in caught] == [True]
    with pytest.raises(SettingError, match=cause):
        small_trainer(backend="triton")
