"""Each network of the zoo, through all that users do with a run."""

import math

import pytest
import torch

import fastgman
from fastgman import Config, Trainer
from fastgman.ops import Ops
from fastgman.training.assembly import assemble
from fastgman.utils.devices import CPU
from tests.engine.custom.zoo import LATENT, ZOO
from tests.support.backends import check_parity, check_replay
from tests.support.common import DEVICE, assert_equal_states, assert_near, noise_images, seeded, state_of

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated", "error::RuntimeWarning")

IMAGES = noise_images(40, channels=3)
# On a GPU, the backward pass of fused attention adds in no fixed order.
NOT_DETERMINISTIC_ON_A_GPU = ("attention",)


def networks(name, seed=0):
    torch.manual_seed(seed)
    generator, discriminators = ZOO[name]()
    return {"generator": generator, "discriminators": discriminators}


def trainer_of(name, out=None, seed=0, **settings):
    config = Config(**{"latent_dim": LATENT, "batch_size": 4, "penalty": None, "precision": "fp32"} | settings)
    return Trainer(IMAGES, config, out, progress=False, **networks(name, seed))


@pytest.fixture(scope="module")
def evaluator():
    return fastgman.Evaluator(IMAGES, labels=torch.arange(40) % 2, count=40, metric="classifier")


@pytest.mark.parametrize("name", ZOO)
def test_the_whole_journey(name, tmp_path, evaluator):
    settings = {"penalty": "r1", "precision": "bf16"}
    unbroken = trainer_of(name, **settings).fit(4)
    trainer_of(name, tmp_path, **settings).fit(2)
    # Networks that are built again have other weights and buffers, so all must come from the checkpoint.
    resumed = trainer_of(name, tmp_path, seed=1, **settings).fit(4)
    if DEVICE == CPU or name not in NOT_DETERMINISTIC_ON_A_GPU:
        assert_equal_states(state_of(resumed), state_of(unbroken))

    run = fastgman.load(tmp_path, **networks(name, seed=2))
    samples = run.sample(5, seed=0)
    assert samples.shape == (5, 3, 16, 16)
    assert torch.equal(run.sample(5, seed=0), samples)
    assert torch.equal(resumed.sample(5, seed=0), samples)
    assert math.isfinite(evaluator.score(run)["classifier_distance"])
    assert fastgman.gmam(run, resumed.snapshot(), IMAGES).score == 0

    run.export(tmp_path / "generator.pt2")
    assert_same_generator(torch.export.load(tmp_path / "generator.pt2").module, run)


def assert_same_generator(open_export, run):
    for count in (1, 2, 7):
        latents, outputs = 2 * torch.rand(count, LATENT, generator=seeded(count)) - 1, []
        for generator in (open_export(), run.generator()):
            torch.manual_seed(0)
            outputs.append(generator(latents))
        assert_near(*outputs, 1e-4)


@pytest.mark.parametrize("name", ["DCGAN", "spectral norm as a hook"])
def test_an_onnx_export_takes_flat_latents_in_any_number(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = trainer_of(name).fit(2).snapshot()
    run.export(tmp_path / "generator.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "generator.onnx")
    assert_same_generator(lambda: lambda z: torch.from_numpy(session.run(None, {"latents": z.numpy()})[0]), run)


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("penalty", [None, "gp"])
def test_the_engine_equals_the_reference_and_replays(name, penalty):
    config, own = Config(latent_dim=LATENT, batch_size=4, penalty=penalty), networks(name)
    spec, _ = assemble(IMAGES, config, own["generator"], own["discriminators"], CPU)
    if penalty:
        check_parity(spec, steps=2)
    else:
        check_replay(spec, Ops(), CPU, steps=2)
