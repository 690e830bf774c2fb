"""Exported generators."""

import os
import resource
import subprocess
import sys

import pytest
import torch
from torch import nn

import fastgman
from fastgman import Config, RunError, Trainer
from fastgman.cli import main
from fastgman.method.aggregates import AGGREGATES
from fastgman.runs.checkpoint import Checkpoint, write_checkpoint
from tests.runs.test_sampling import PETS, assert_same_pixels, latents_of, random_run
from tests.support.common import SMALL, noise_images


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(run, folder):
    write_checkpoint(Checkpoint(run.spec, "", run.state), folder / "checkpoint.safetensors")
    return str(folder)


def own_run(generator):
    return Trainer(noise_images(), Config(**SMALL), generator=generator, progress=False).snapshot()


def onnx_images(path, **inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return torch.from_numpy(session.run(["samples"], {name: each.numpy() for name, each in inputs.items()})[0])


def test_a_program_gives_the_samples_without_fastgman_at_any_batch_size(tmp_path):
    folder, z = saved(random_run(), tmp_path), latents_of(7, 0)
    assert main(["export", folder]) == 0
    torch.save(z, "z.pt")
    program = (
        "import sys, torch; sys.modules['fastgman'] = None; module = torch.export.load('generator.pt2').module(); "
        "torch.save(torch.cat([module(part) for part in torch.load('z.pt').split(6)]), 'images.pt')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert_same_pixels(fastgman.load(folder).sample(latents=z), torch.load("images.pt"))


class Reshaping(nn.Linear):
    def forward(self, z):
        return super().forward(z).tanh().view(len(z), 1, 16, 16)


class Wrapping(Reshaping):
    def forward(self, *inputs):
        return super().forward(*inputs)


def test_a_generator_with_star_arguments_that_calls_len_exports_for_any_batch_size():
    run, z = own_run(Wrapping(8, 256)), latents_of(7, 0)
    run.export("g.onnx")
    images = torch.cat([onnx_images("g.onnx", latents=part) for part in z.split(6)])
    assert_same_pixels(run.sample(latents=z), images)


class Branching(Reshaping):
    def forward(self, z):
        return super().forward(z if z.sum() > 0 else -z)


class Squeezing(nn.Linear):
    def forward(self, z):
        return super().forward(z).tanh().squeeze().unflatten(1, (1, 16, 16))


@pytest.mark.parametrize("kind", [Branching, Squeezing])
def test_a_generator_that_cannot_take_any_batch_is_refused_with_the_remedy(kind, capfd):
    with pytest.raises(RunError, match=r"cannot be exported.*z\.shape\[0\]") as caught:
        own_run(kind(8, 256)).export("g.pt2")
    assert ("\n" not in str(caught.value), capfd.readouterr().err, os.listdir()) == (True, "", [])


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_is_refused_and_the_module_behind_it_exports():
    plain = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Unflatten(1, (1, 16, 16)))
    traced, z = torch.jit.trace(plain, latents_of(2, 0)), latents_of(3, 0)
    trainer = Trainer(noise_images(), Config(**SMALL), "run", generator=traced, progress=False).fit(1)
    with pytest.raises(RunError, match="cannot export TorchScript"):
        trainer.snapshot().export("g.pt2")
    fastgman.load("run", generator=plain).export("g.pt2")
    assert_same_pixels(trainer.sample(latents=z), torch.export.load("g.pt2").module()(z))


def test_only_an_earlier_export_is_replaced(tmp_path, capsys):
    folder, path = saved(random_run(), tmp_path), tmp_path / "generator.pt2"
    path.write_text("mine")
    assert main(["export", folder]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert path.read_text() == "mine"
    assert main(["export", folder, "--overwrite"]) == 0
    whole, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) // 2, limits[1]))
    try:
        assert main(["export", folder]) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "generator.pt2 cannot be written" in capsys.readouterr().err
    assert path.read_bytes() == whole


def test_a_conditional_export_takes_labels():
    run, z, labels = random_run((1, 16, 24), PETS), latents_of(7, 0), torch.arange(7) % 3
    run.export("g.onnx")
    parts = zip(z.split(6), labels.split(6), strict=True)
    images = torch.cat([onnx_images("g.onnx", latents=latents, labels=each) for latents, each in parts])
    assert_same_pixels(run.sample(latents=z, label=labels), images)


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes = nn.Embedding(3, 8)
        self.body = nn.Sequential(nn.Linear(8, 256), nn.BatchNorm1d(256), nn.Tanh(), nn.Unflatten(1, (1, 16, 16)))

    def forward(self, z, labels):
        return self.body(z * self.classes(labels))


def test_an_own_conditional_generator_samples_and_exports_without_its_registered_aggregate():
    fastgman.register_aggregate("lost", lambda losses, lam: losses.median())
    config, numbers = Config(**SMALL, conditional=True, aggregate="lost"), [5, 7, 9] * 4
    Trainer(noise_images(12), config, "run", labels=numbers, generator=Embedding(), progress=False).fit(2)
    del AGGREGATES["lost"]

    run, z = fastgman.load("run", generator=Embedding()), latents_of(3, 0)
    run.export("g.pt2")
    images = torch.export.load("g.pt2").module()(z, torch.tensor([2, 0, 1]))
    assert_same_pixels(run.sample(latents=z, label=[9, 5, 7]), images)
