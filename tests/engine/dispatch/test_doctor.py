"""The doctor command, with stand-ins for the kernels."""

import json

import pytest
import torch

from fastgman import Config, Trainer
from fastgman.cli import main
from fastgman.cli.doctor import as_text
from tests.support.common import DEVICE, noise_images

SETTINGS = {"width": 16, "batch_size": 2, "discriminators": 2, "image_size": 16, "precision": "fp32"}
COMMAND = ["doctor", *(f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items())]

on_a_cpu = pytest.mark.skipif(DEVICE.type == "cuda", reason="is about a machine with no GPU")


@pytest.fixture
def doctor(kernels, monkeypatch, capsys):
    def doctor(*flags):
        assert main([*COMMAND, *flags]) == 0
        return capsys.readouterr().out

    monkeypatch.setattr("fastgman.cli.doctor.why_no_kernels", lambda device: None)
    return doctor


def by_first_word(text):
    return {line.split()[0]: line for line in reversed(text.splitlines()) if line}


def test_doctor_explains_each_op(kernels, doctor):
    kernels.slow, kernels.replaced["adam"] = {"conv"}, lambda *args: None
    lines = by_first_word(doctor("--channels=3", "--image-size", "16", "24", "--conditional", "--classes=7"))
    assert {"device", "versions", "precision", "graph", "gather", "embedding_gradient"} <= lines.keys()
    assert torch.__version__.partition("+")[0] in lines["versions"]
    assert lines["pack_inputs"].split()[1].endswith("3×16×24")
    assert lines["conv"].endswith("the kernel is slower")
    assert "differs from its twin" in lines["adam"]
    assert lines["pack_inputs"].split()[2:6] == ["kernel", "1.0", "-", "2.0"]


def test_tuning_replaces_a_finding_by_the_fastest_right_tile_and_runs_then_use_it(kernels, doctor):
    def choices_of_a_run():
        trainer = Trainer(noise_images(), Config(**SETTINGS), progress=False).fit(1)
        return {choice for call, choice in trainer._plan.record()["choices"].items() if call.startswith("conv(")}

    kernels.candidates = [[0.1, 9], [0.7, 0], [0.4, 0]]
    assert choices_of_a_run() == {"kernel"}
    text = doctor("--tune")
    assert by_first_word(text)["conv"].split()[2:8] == ["kernel", "[0.4,", "0]", "1.0", "0.4", "2.0"]
    assert "cannot use kernel [0.1, 9]: ArithmeticError: it differs from its twin" in text
    assert choices_of_a_run() == {"kernel [0.4, 0]"}


def test_doctor_shows_the_graphs_form(doctor):
    report = json.loads(doctor("--json"))
    report["graph"] = {"choice": "branches", "microseconds": {"one stream": 400, "branches": 280}, "reason": None}
    assert by_first_word(as_text(report))["graph"].endswith("branches (one stream 400.0 µs, branches 280.0 µs)")


@on_a_cpu
def test_doctor_times_the_twins_on_a_cpu(capsys):
    assert main([*COMMAND, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert "need a CUDA device" in report["unsupported_reason"]
    assert all(found["microseconds"]["twin"] > 0 for found in report["ops"].values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        pytest.param(["--tune"], "no kernel to tune: Triton's kernels need a CUDA device", marks=on_a_cpu),
        (["--classes=5"], "--classes needs --conditional"),
        (["--conditional", "--classes=1"], "--classes must be"),
    ],
)
def test_doctor_refuses_what_it_cannot_do(flags, message, capsys):
    assert main([*COMMAND, *flags]) != 0
    assert message in capsys.readouterr().err
