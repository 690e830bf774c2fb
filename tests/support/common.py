"""What many tests share: the device, small runs, and comparing tensors."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from fastgman import Config, Trainer
from fastgman.models.spec import RunSpec

ROOT = Path(__file__).parents[2]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")

SMALL = {"discriminators": 3, "batch_size": 4, "width": 16, "latent_dim": 8, "dropout": (0.1, 0.5)}


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def noise_images(count=37, channels=1, side=16, seed=0):
    return torch.randint(256, (count, channels, side, side), dtype=torch.uint8, generator=seeded(seed))


def spec_for(config, shape, classes=3):
    return RunSpec(config, shape, classes=tuple(map(str, range(classes))) if config.conditional else ())


def small_spec(shape=(1, 16, 16), **settings):
    return spec_for(Config(**(SMALL | settings)), shape)


def small_trainer(out=None, backend="auto", data=None, **settings):
    data = noise_images() if data is None else data
    return Trainer(data, Config(**(SMALL | settings)), out, backend=backend, progress=False)


def state_of(trainer):
    return trainer._backend.state()


def assert_near(got, wanted, tolerance, name="", floor=0.0):
    """The RMS error is within `tolerance` of the wanted RMS, plus `floor`. A NaN on either side fails."""
    assert got.shape == wanted.shape, name
    got, wanted = got.detach().cpu().double(), wanted.detach().cpu().double()
    error, size = (got - wanted).square().mean().sqrt(), wanted.square().mean().sqrt()
    assert error <= tolerance * size + floor, f"{name}: error {error:.3g} against a size of {size:.3g}"


def assert_same_changes(got, wanted, before, tolerance, floor=0.0):
    """Compare how two states moved, since weights move far less than their size."""
    assert got.keys() == wanted.keys() == before.keys()
    for name in before:
        assert_near(got[name].double() - before[name], wanted[name].double() - before[name], tolerance, name, floor)


def assert_equal_states(got, wanted):
    assert got.keys() == wanted.keys()
    for name in wanted:
        assert torch.equal(got[name], wanted[name]), f"{name} differs"
