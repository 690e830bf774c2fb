"""Each network of the zoo, through all that users do with a run."""

import math

import pytest
import torch

import fastgman
from fastgman import Config, Trainer
from fastgman.evaluation import classifier
from fastgman.ops import Ops
from fastgman.utils.devices import CPU
from tests.engine.custom.zoo import CLASSES, LATENT, ZOO
from tests.support.backends import check_parity, check_replay
from tests.support.common import DEVICE, assert_equal_states, assert_near, seeded, state_of

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated", "error::RuntimeWarning")

LABELS = torch.arange(40) % CLASSES
# On a GPU, the backward pass of fused attention adds in no fixed order.
NOT_DETERMINISTIC_ON_A_GPU = ("attention",)


def networks(name, seed=0):
    torch.manual_seed(seed)
    generator, discriminators = ZOO[name]()
    return {"generator": generator, "discriminators": discriminators}


def images_for(name):
    return torch.randint(256, (40, 3, 16, 24 if name == "rectangles" else 16), dtype=torch.uint8, generator=seeded())


def trainer_of(name, out=None, seed=0, **settings):
    usual = {"latent_dim": LATENT, "batch_size": 4, "penalty": None, "precision": "fp32"}
    config = Config(conditional=name == "conditional", **usual | settings)
    labels = LABELS if config.conditional else None
    return Trainer(images_for(name), config, out, labels=labels, progress=False, **networks(name, seed))


@pytest.fixture(autouse=True)
def _a_quick_classifier(monkeypatch):
    monkeypatch.setattr(classifier, "_STEPS", 2)  # its skill does not matter here


def saved_and_resumed(name, folder, **settings):
    """Checks that the run resumes bit for bit, and returns it as it was saved."""
    trainer = trainer_of(name, folder, **settings).fit(2)
    saved = trainer.snapshot()
    # Networks that are built again have other weights and buffers, so all must come from the checkpoint.
    resumed = trainer_of(name, folder, seed=1, **settings)
    for _ in range(2):
        trainer.step()
        resumed.step()
    if DEVICE == CPU or name not in NOT_DETERMINISTIC_ON_A_GPU:
        assert_equal_states(state_of(resumed), state_of(trainer))
    return saved


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DCGAN", {"precision": "bf16"}),
        ("hand-written norms", {"penalty": "gp", "update": "alternating", "critic_steps": 2}),
        ("spectral norm as a hook", {"ema": None}),
        ("rectangles", {"augment": ("translation", "cutout", "colour"), "mirror": True, "penalty": "r1+r2"}),
    ],
)
def test_other_settings_resume_too(name, settings, tmp_path):
    saved_and_resumed(name, tmp_path, **settings)


@pytest.mark.filterwarnings("ignore:the classifier is right on")
@pytest.mark.parametrize("name", ZOO)
def test_the_whole_journey(name, tmp_path):
    saved = saved_and_resumed(name, tmp_path, penalty="r1", precision="bf16")

    run = fastgman.load(tmp_path, **networks(name, seed=2))
    samples = run.sample(5, seed=0)
    images = images_for(name)
    assert samples.shape == (5, *images.shape[1:])
    assert torch.equal(run.sample(5, seed=0), samples)
    assert torch.equal(saved.sample(5, seed=0), samples)
    assert math.isfinite(
        fastgman.evaluate(run, images, metric="classifier", labels=LABELS, count=40)["classifier_distance"]
    )
    assert math.isfinite(fastgman.gmam(run, saved, images, count=10, labels=LABELS).score)

    generator = networks(name)["generator"]
    assert type(run.generator()) is type(generator)
    assert run.generator().state_dict().keys() - generator.state_dict().keys() <= {"4.offset"}  # a late buffer

    run.export(tmp_path / "generator.pt2")
    assert_same_generator(torch.export.load(tmp_path / "generator.pt2").module, run)


def assert_same_generator(open_export, run):
    for count in (1, 2, 7):
        latents, outputs = 2 * torch.rand(count, LATENT, generator=seeded(count)) - 1, []
        labels = [LABELS[:count]] if run.classes else []
        for generator in (open_export(), run.generator()):
            torch.manual_seed(0)
            outputs.append(generator(latents, *labels))
        assert_near(*outputs, 1e-4)


@pytest.mark.parametrize("name", ["DCGAN", "hand-written norms", "modulated convolutions"])
def test_an_onnx_export_takes_flat_latents_in_any_number(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = trainer_of(name).fit(2).snapshot()
    run.export(tmp_path / "generator.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "generator.onnx")
    assert_same_generator(lambda: lambda z: torch.from_numpy(session.run(None, {"latents": z.numpy()})[0]), run)


@pytest.mark.parametrize("name", ZOO)
def test_the_engine_equals_the_reference_and_replays(name):
    spec = trainer_of(name, penalty="gp")._spec
    check_parity(spec, steps=2)
    check_replay(spec, Ops(), CPU, steps=2)
