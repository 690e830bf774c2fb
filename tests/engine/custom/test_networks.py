"""Users' own generators and discriminators."""

import random
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastgman
from fastgman import Config, DataError, RunError, SettingError, Trainer
from fastgman.engine.bank import Bank
from fastgman.engine.custom.copies import private_copies
from fastgman.engine.custom.validation import check_own_networks
from fastgman.models.networks import Networks
from fastgman.utils.devices import CPU
from tests.engine.custom.zoo import Apply
from tests.support import strategies
from tests.support.backends import check_parity, check_replay_safety
from tests.support.common import (
    DEVICE,
    SMALL,
    assert_equal_states,
    assert_near,
    noise_images,
    seeded,
    small_spec,
    small_trainer,
    state_of,
)
from tests.support.replay import recorded_graphs

CONFIG = Config(**SMALL, penalty=None)
POINTS = 5 * torch.randn(50, 2, generator=seeded())


@pytest.fixture(autouse=True)
def _seeded_modules():
    torch.manual_seed(0)


class Noise(nn.Module):
    def forward(self, x):
        return x + 0.1 * torch.randn_like(x)


class View(nn.Module):
    """As tutorials flatten, which fails on channels-last maps."""

    def forward(self, x):
        return x.view(len(x), -1)


class Labelled(nn.Module):
    """Lets the label scale a network's input."""

    def __init__(self, network, classes):
        super().__init__()
        self.network, self.gains = network, nn.Embedding(classes, 1)

    def forward(self, x, labels):
        return self.network(x * self.gains(labels).view(-1, *[1] * (x.dim() - 1)))


def image_generator(latent_dim=8, shape=(1, 16, 16)):
    channels, height, width = shape
    first = [nn.Linear(latent_dim, height * width), nn.Unflatten(1, (4, height // 2, width // 2))]
    last = [nn.ConvTranspose2d(4, channels, 4, 2, 1), nn.Tanh()]
    return nn.Sequential(*first, nn.BatchNorm2d(4), nn.GELU(), Noise(), *last)


def image_critic(kind, shape=(1, 16, 16)):
    channels, height, width = shape
    conv = nn.Conv2d(channels, 4, 4, 2, 1, bias=kind != "norm")
    middle = {
        "norm": lambda: [conv, nn.BatchNorm2d(4), nn.LeakyReLU(0.2), nn.Flatten()],
        "smooth": lambda: [conv, nn.Tanh(), nn.Dropout(0.3), View()],
        "spectral": lambda: [nn.utils.spectral_norm(conv), nn.SiLU(), nn.Flatten()],
    }
    return nn.Sequential(*middle[kind](), nn.Linear(height * width, 1))


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Softplus(), Noise(), nn.Linear(16, outputs))


def on_points(out=None, generator=None, discriminators=None, data=POINTS, **options):
    networks = {"generator": generator or mlp(8, 2), "discriminators": discriminators or [mlp(2, 1), mlp(2, 1)]}
    return Trainer(data, CONFIG, out, progress=False, **networks, **options)


@settings(max_examples=16)
@given(strategies.specs(), st.sampled_from([(True, False), (False, True), (True, True)]))
def test_the_engine_equals_the_reference_and_is_safe_to_replay(drawn, own):
    torch.manual_seed(drawn.config.seed)
    generator = image_generator(drawn.config.latent_dim, drawn.shape)
    critics = [image_critic(kind, drawn.shape) for kind in ("norm", "smooth", "spectral")]
    if drawn.classes:
        generator, *critics = (Labelled(network, len(drawn.classes)) for network in (generator, *critics))
    generator, critics = private_copies(generator if own[0] else None, critics if own[1] else None)
    config = replace(drawn.config, discriminators=3) if critics else drawn.config
    spec = replace(drawn, config=config, generator=generator, discriminators=critics)
    check_own_networks(spec, config, noise_images(), CPU)
    check_parity(spec)
    check_replay_safety(spec)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("kind", ["norm", "smooth"])
def test_gradients_equal_a_hand_written_step_with_real_and_fake_apart(backend, kind):
    generator, critic = image_generator(), image_critic(kind)
    generator[4], critic[2] = nn.Identity(), critic[2] if kind == "norm" else nn.Identity()  # nothing random
    config = replace(CONFIG, objective="wasserstein", penalty="r1", penalty_weight=3, precision="fp32")
    trainer = Trainer(noise_images(), config, generator=generator, discriminators=[critic], backend=backend)
    real, latents = torch.rand(4, 1, 16, 16).requires_grad_(), torch.rand(4, 8)
    trainer.step(real, latents)

    logits = critic(real)
    value = logits.mean() - critic(generator(latents)).mean()
    (slope,) = torch.autograd.grad(logits.sum(), real, create_graph=True)
    losses = {"discriminators.0": (critic, 1.5 * slope.square().sum() / 4 - value), "generator": (generator, value)}
    for player, (module, loss) in losses.items():
        for name, weight in module.named_parameters():
            (wanted,) = torch.autograd.grad(loss, weight, retain_graph=True)
            assert_near(state_of(trainer)[f"adam_mean.{player}.{name}"], wanted, 1e-4, name, floor=1e-7)


def test_a_copy_of_the_built_in_generator_trains_like_it_against_the_fused_bank():
    generator = Networks(small_spec()).generator
    own = Trainer(noise_images(), replace(CONFIG, precision="fp32", penalty="r1"), generator=generator, progress=False)
    assert isinstance(own._backend._critics, Bank)
    built_in = small_trainer(precision="fp32")
    for name, tensor in built_in._backend._tensors().items():
        own._backend._tensors()[name].copy_(tensor.reshape(own._backend._tensors()[name].shape))
    for _ in range(3):
        assert_near(own.step().values, built_in.step().values, 1e-4)


def test_the_users_modules_and_random_state_are_left_alone_and_frozen_weights_stay():
    generator, critic = mlp(8, 2), mlp(2, 1)
    generator[0].requires_grad_(False)
    before, random_state = {name: t.clone() for name, t in generator.state_dict().items()}, torch.get_rng_state()
    trainer = on_points(None, generator, critic).fit(3)
    assert trainer.config.discriminators == 1
    assert_equal_states(generator.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(trainer.generator()[0].weight, generator[0].weight)
    assert not torch.equal(trainer.generator()[3].weight, generator[3].weight)


def test_a_run_on_vectors_resumes_bit_for_bit_and_opens_with_its_modules(tmp_path):
    generator, critics = mlp(8, 2), [nn.Sequential(nn.BatchNorm1d(2), mlp(2, 1)), mlp(2, 1)]
    unbroken = on_points(None, generator, critics).fit(6)
    on_points(tmp_path, generator, critics).fit(3)
    assert_equal_states(state_of(on_points(tmp_path, generator, critics).fit(6)), state_of(unbroken))

    run = fastgman.load(tmp_path, generator=mlp(8, 2))
    samples = run.sample(7, seed=1)
    assert (samples.shape, samples.dtype) == ((7, 2), torch.float32)
    assert torch.equal(samples, unbroken.sample(7, seed=1))
    loaded = fastgman.load(tmp_path, discriminators=critics).discriminators()[0]
    assert_equal_states(loaded.state_dict(), unbroken.discriminators()[0].state_dict())
    with pytest.raises(RunError, match=r"own discriminators.*load\(path, discriminators=\.\.\.\)"):
        run.discriminators()
    with pytest.raises(RunError, match=r"other networks: generator.3.bias is \(2,\) there and \(3,\) here"):
        fastgman.load(tmp_path, generator=mlp(8, 3))
    with pytest.raises(RunError, match=r"another run: discriminators\.[01]\."):
        on_points(tmp_path, generator, critics[::-1])


def test_own_and_built_in_runs_are_not_mixed_up(tmp_path):
    small_trainer(tmp_path).fit(1)
    with pytest.raises(RunError, match="built-in generator"):
        fastgman.load(tmp_path, generator=image_generator())
    with pytest.raises(RunError, match="own networks are none there and generator here"):
        Trainer(noise_images(), CONFIG, tmp_path, generator=image_generator())


@pytest.mark.parametrize("shape", [(1, 28, 28), (28, 28), (784,), (1, 32, 32)])
def test_the_generator_decides_the_shape_of_images(tmp_path, shape):
    count = int(np.prod(shape))
    generator = nn.Sequential(nn.Linear(8, count), nn.Unflatten(1, shape))
    trainer = on_points(tmp_path, generator, [nn.Sequential(nn.Flatten(), nn.Linear(count, 1))], data=None).fit(1)
    samples = trainer.sample(2)
    assert (samples.shape, samples.dtype) == ((2, *shape), torch.uint8)
    assert (tmp_path / "samples.png").exists() == (len(shape) == 3)


def attends(x):
    tokens = x.view(len(x), 1, 2, 8)
    return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).flatten(1)


def reads_cudnn_flags(x):
    with torch.backends.cudnn.flags(enabled=False):
        return x


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("penalty", ["gp", "r1+r2"])
def test_modules_may_work_in_place_attend_or_be_compiled(backend, penalty):
    def run(scale, wrap):
        torch.manual_seed(0)
        generator = nn.Sequential(Apply(scale), mlp(8, 2))
        parts = [
            [Apply(scale), nn.Linear(2, 16), Apply(attends), Apply(reads_cudnn_flags), nn.Linear(16, 1)]
            for _ in range(2)
        ]
        config, critics = (
            replace(CONFIG, split_batch=False, penalty=penalty),
            [wrap(nn.Sequential(*each)) for each in parts],
        )
        trainer, real = (
            Trainer(POINTS, config, generator=generator, discriminators=critics, backend=backend),
            POINTS[:4].clone(),
        )
        trainer.step(real)
        assert torch.equal(real, POINTS[:4])
        return state_of(trainer)

    assert_equal_states(run(lambda x: x.mul_(3), torch.compile), run(lambda x: x * 3, lambda module: module))


def test_a_frozen_batch_norm_stays_frozen():
    generator = nn.Sequential(nn.BatchNorm1d(8).eval(), mlp(8, 2), nn.BatchNorm1d(2))
    trainer = on_points(None, generator).fit(2)
    for copy in (trainer.generator(), trainer.generator(ema=False)):
        assert copy[0].running_var.tolist() == [1] * 8
        assert copy[2].running_var.tolist() != [1] * 2


class Hooked(nn.Module):
    def __init__(self, hook):
        super().__init__()
        self.layer, self.hook = nn.Linear(2, 1), hook
        self.notes, self.source = {"run": SimpleNamespace(calls=0)}, np.random.default_rng(0)
        self.seen = torch.ones(())

    def forward(self, x):
        return self.layer(x) * self.hook(self, x)


def counts(module, x):
    module.notes["run"].calls += 1
    return 1 if module.notes["run"].calls < 1000 else 2  # far later than any trial run would see


def rebinds(module, x):
    module.seen = module.seen.clamp(1, 1)  # a plain attribute, which the step cannot put back as it does a buffer
    return module.seen


@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        (lambda module, x: 2 if x.mean() > 0 else 1, "reads a tensor's values on the host"),
        (lambda module, x: 1 + x[x > 0].sum(), "reads a tensor's values on the host"),
        (lambda module, x: torch.tensor([2.0], device=x.device), "makes a tensor from Python values"),
        (lambda module, x: 1 + (random.random() > 2), "draws from Python's or NumPy's generator"),
        (lambda module, x: 1 + (module.source.random() > 2), "keeps a changing value in Python"),
        (counts, "keeps a changing value in Python"),
        (lambda module, x: checkpoint(lambda y: y * torch.rand_like(y), x, use_reentrant=False).mean(), "rewinds"),
        (rebinds, "replaces a tensor between calls"),
    ],
)
def test_a_module_that_cannot_be_captured_trains_uncaptured_with_one_message(hook, reason):
    generator, critics = mlp(8, 2), [mlp(2, 1), Hooked(hook)]
    graphs = nullcontext() if DEVICE.type == "cuda" else recorded_graphs()
    with (
        graphs,
        pytest.warns(RuntimeWarning, match=f"discriminator 1 cannot be captured, because it {reason}") as caught,
    ):
        trainer = on_points(None, generator, critics).fit(3)
    assert sum("CUDA graph" in str(warning.message) for warning in caught) == 1
    reference = on_points(None, generator, critics, backend="reference").fit(3)
    assert_near(trainer.step().values, reference.step().values, 1e-4)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: on_points(generator=mlp(9, 2)), SettingError, r"the generator fails on an input of shape \(8, 8\)"),
        (lambda: on_points(generator=mlp(8, 3)), DataError, r"shape \(2,\), and the generator's \(3,\)"),
        (lambda: on_points(generator=nn.Tanh()), SettingError, "must have parameters"),
        (lambda: on_points(discriminators=[mlp(2, 2)]), SettingError, "one logit for each sample"),
        (lambda: on_points(discriminators=[mlp(2, 1)] * 2), SettingError, "same module twice"),
        (lambda: on_points(discriminators=3), SettingError, r"Config\(discriminators=N\)"),
        (
            lambda: on_points(discriminators=nn.Sequential(mlp(2, 1), nn.Sigmoid(), nn.Flatten(0))),
            SettingError,
            "sigmoid",
        ),
        (lambda: on_points(data=POINTS.index_fill(0, torch.tensor(7), torch.nan)), DataError, "sample 7 holds NaN"),
        (lambda: Trainer(POINTS, CONFIG, generator=mlp(8, 2)), SettingError, "your own discriminators too"),
        (lambda: Trainer(noise_images(channels=3), CONFIG, generator=image_generator()), DataError, "3 channels"),
    ],
)
def test_a_misfit_is_refused_before_the_first_step(build, error, message):
    with pytest.raises(error, match=message):
        build()
