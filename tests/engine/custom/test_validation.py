"""What is refused, or remarked on, before the first step."""

import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastgman
from fastgman import Config, SettingError, Trainer
from tests.engine.custom.zoo import (
    LATENT,
    Apply,
    Checkpointed,
    ConditionalGenerator,
    ProjectionDiscriminator,
    conv,
    discriminator_with,
    generator_with,
)
from tests.support.common import DEVICE, SMALL, noise_images, seeded


@pytest.fixture(autouse=True)
def _seeded_modules():
    torch.manual_seed(0)


def trainer_of(generator=None, discriminator=None, data=None, out=None, **settings):
    config = Config(**{"latent_dim": LATENT, "batch_size": 4, "penalty": None, "precision": "fp32"} | settings)
    networks = {"generator": generator or generator_with(), "discriminators": [discriminator or discriminator_with()]}
    labels = torch.arange(37) % 3 if config.conditional else None
    return Trainer(
        noise_images(channels=3) if data is None else data, config, out, labels=labels, progress=False, **networks
    )


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        return upstream * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Keeping(nn.Module):
    """Computes `function(self, x)`, and has these attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def running_mean(module, x):
    module.mean = 0.5 * module.mean + 0.5 * x.detach().abs().mean()
    return x - module.mean


def running_mean_with_its_history(module, x):
    module.mean = 0.5 * module.mean + 0.5 * x.abs().mean()
    return x - module.mean


def decays_in_place(module, x):
    return x * module.scale.mul_(0.9)


def remembers_all(module, x):
    module.history = torch.cat([module.history, x.detach().mean()[None]])
    return x


def keeps_its_noise(module, x):
    module.noise = torch.randn_like(x)
    return x + module.noise


def attends(x):
    return nn.functional.scaled_dot_product_attention(*[x.contiguous()] * 3)


def attends_plainly(x):
    with sdpa_kernel(SDPBackend.MATH):
        return attends(x)


def annealed(module, x):
    module.calls += 1
    x = x + torch.randn_like(x) / module.calls
    module.logged = x.detach()  # which no later call reads
    return x


def through_a_closure():
    layer = conv()
    return Keeping(lambda _, x: layer(x), layer=layer)


def float32_only(x):
    if x.dtype != torch.float32:
        raise TypeError("expected float32")
    return x


def of_one_batch_size(x):
    return x.view(4, -1).view(4, 4, 8, 8)


@pytest.mark.parametrize("player", ["generator", "discriminator"])
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: Checkpointed(conv(), reentrant=True), "use_reentrant=False"),
        (lambda: Keeping(running_mean, mean=torch.zeros(())), r"carries 2\.mean from call to call.*register_buffer"),
        (lambda: Keeping(running_mean_with_its_history, mean=torch.zeros(())), r"carries 2\.mean from call to call"),
        (lambda: Keeping(remembers_all, history=nn.Buffer(torch.zeros(0))), "shape of 2.history in each call"),
        (through_a_closure, "weights that are not its own"),
        (lambda: Apply(float32_only), "precision='fp32'"),
        (lambda: Keeping(lambda _, x: x, lock=threading.Lock()), "cannot be copied"),
        (lambda: Keeping(None, taps=nn.Buffer(torch.ones(2, dtype=torch.cfloat))), "2.taps must be a dense tensor"),
    ],
)
def test_a_layer_that_cannot_work_is_refused_with_the_remedy(player, layer, message):
    network = (generator_with if player == "generator" else discriminator_with)(layer())
    with pytest.raises(SettingError, match=message):
        trainer_of(**{player: network}, precision="bf16")


def after_the_logit(function):
    return nn.Sequential(discriminator_with(), Apply(function))


@pytest.mark.parametrize(
    ("discriminator", "message"),
    [
        (lambda: discriminator_with(Apply(torch.no_grad(torch.tanh))), r"no gradient back.*requires_grad_\(False\)"),
        (lambda: nn.Sequential(nn.Conv2d(3, 1, 4, 4), nn.Sigmoid(), nn.AvgPool2d(4)), "remove the sigmoid"),
        (lambda: after_the_logit(lambda x: torch.cat([x, -x], 1).softmax(1)[:, :1]), "remove the softmax"),
        (lambda: after_the_logit(lambda x: (x, x)), "got tuple. Wrap it"),
        (lambda: discriminator_with(Apply(torch.Tensor.double)).double(), "has float32 weights"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 1)), "must take the shape that the generator makes"),
    ],
)
def test_a_discriminator_that_cannot_work_is_refused_with_the_remedy(discriminator, message):
    with pytest.raises(SettingError, match=message):
        trainer_of(discriminator=discriminator())


def test_a_bank_is_given_as_its_modules():
    bank = fastgman.nn.DiscriminatorBank((1, 16, 16), discriminators=2, width=16)
    with pytest.raises(SettingError, match=r"bank\.to_modules\(\)"):
        Trainer(noise_images(), discriminators=bank)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the fault is oneDNN's")
def test_a_map_narrower_than_the_stride_is_refused_in_bf16():
    discriminator = nn.Sequential(nn.Conv2d(3, 32, 16), nn.Conv2d(32, 1, 3, 2, 1))
    with pytest.raises(SettingError, match=r"layer 1 of discriminator 0.*precision='fp32'"):
        trainer_of(discriminator=discriminator, precision="bf16")
    assert trainer_of(discriminator=discriminator).fit(1).steps == 1


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_of_the_first_layers_is_refused_too():
    with pytest.raises(SettingError, match="use_reentrant=False"):
        trainer_of(nn.Sequential(Checkpointed(nn.Linear(LATENT, LATENT), reentrant=True), generator_with()))


@pytest.mark.filterwarnings("ignore:.*CUDA graph")
def test_a_generator_may_hand_its_latents_to_numpy():
    bends = Apply(lambda z: torch.from_numpy(np.arcsin(z.cpu().numpy())).to(z.device))
    assert trainer_of(nn.Sequential(bends, generator_with())).fit(1).steps == 1


def test_a_penalty_is_refused_where_it_would_be_lost():
    discriminator = discriminator_with(Apply(Swish.apply))
    with pytest.raises(SettingError, match=r"no second derivative.*penalty=None"):
        trainer_of(discriminator=discriminator, penalty="r1")
    assert trainer_of(discriminator=discriminator).fit(1).steps == 1


def test_checkpointed_attention_under_a_penalty_is_refused_with_a_remedy_that_works():
    with pytest.raises(SettingError, match=r"sdpa_kernel\(SDPBackend.MATH\)"):
        trainer_of(discriminator=discriminator_with(Checkpointed(Apply(attends))), penalty="r1")
    assert trainer_of(discriminator=discriminator_with(Checkpointed(Apply(attends_plainly))), penalty="r1").fit(1).steps


def test_a_buffer_may_follow_the_batch_size():
    trainer = trainer_of(generator_with(Keeping(keeps_its_noise, noise=nn.Buffer(torch.zeros(0))))).fit(1)
    assert torch.equal(trainer.sample(3, seed=0), trainer.sample(3, seed=0))


def test_a_buffer_that_changes_between_the_passes_is_refused():
    with pytest.raises(SettingError, match=r"clone\(\) a buffer"):
        trainer_of(discriminator=discriminator_with(Keeping(decays_in_place, scale=nn.Buffer(torch.ones(())))))


def test_a_generator_must_take_any_batch_and_the_latents_of_the_config():
    with pytest.raises(SettingError, match="a batch of any size"):
        trainer_of(generator_with(Apply(of_one_batch_size)))
    with pytest.raises(SettingError, match=r"shape \(5, 768\), where \(5, 3, 16, 16\) are wanted.*eval\(\)"):
        trainer_of(nn.Sequential(generator_with(), Keeping(lambda module, x: x if module.training else x.flatten(1))))
    with pytest.raises(SettingError, match=r"latent_dim=9"):
        trainer_of(latent_dim=9)


@pytest.mark.parametrize(
    ("networks", "conditional", "message"),
    [
        (lambda: (None, ProjectionDiscriminator()), True, r"the generator must take labels.*net\(x, labels\)"),
        (lambda: (ConditionalGenerator(), None), True, "discriminator 0 must take labels"),
        (lambda: (ConditionalGenerator(), None), False, "the generator is called with one input.*conditional=True"),
        (lambda: (ConditionalGenerator(2), ProjectionDiscriminator()), True, "3 classes, and the generator fails"),
        (lambda: (ConditionalGenerator(), ProjectionDiscriminator(2)), True, "3 classes, and discriminator 0 fails"),
    ],
)
def test_networks_must_take_the_labels_that_the_run_has(networks, conditional, message):
    with pytest.raises(SettingError, match=message):
        trainer_of(*networks(), conditional=conditional)


def test_a_counter_in_python_is_named():
    with pytest.warns(RuntimeWarning, match="discriminator 0 carries a Python value.*will not resume exactly"):
        trainer_of(discriminator=discriminator_with(Keeping(annealed, calls=0)))


def test_a_stored_run_goes_on_with_a_tensor_that_a_new_one_is_refused_for(tmp_path):
    trainer_of(generator_with(nn.Identity()), out=tmp_path).fit(1)
    with pytest.warns(RuntimeWarning, match="will not resume exactly"):
        resumed = trainer_of(generator_with(Keeping(running_mean, mean=torch.zeros(()))), out=tmp_path)
    assert resumed.steps == 1


def said_by(build):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build().fit(2)
    return [str(warning.message) for warning in caught if warning.category is RuntimeWarning]


def test_that_auto_means_no_penalty_is_said_once():
    (message,) = said_by(lambda: trainer_of(penalty="auto"))
    assert "penalty='auto' means none" in message
    assert said_by(lambda: trainer_of(penalty=None)) == []


def test_a_registered_aggregate_is_traced_with_a_lam_that_the_run_has():
    def quantile(losses, lam):
        return losses.sort().values.gather(0, (lam * len(losses)).floor().long().view(1)).sum()

    fastgman.register_aggregate("quantile", quantile)
    config = Config(**SMALL, aggregate="quantile", lam=0.5)
    assert said_by(lambda: Trainer(noise_images(), config, progress=False)) == []


def ending_in(*layers):
    return nn.Sequential(*generator_with()[:-1], *layers)


FLOATS = torch.rand(20, 3, 16, 16, generator=seeded())


@pytest.mark.parametrize(
    ("last", "data", "reach"),
    [
        (nn.Sigmoid(), None, "[0, 1]"),
        (nn.ReLU6(), None, "[0, 6]"),
        (Apply(lambda x: 127.5 * (x.tanh() + 1)), None, "[0, 255]"),
        (nn.Tanh(), 255 * FLOATS, "[-1, 1]"),
        (nn.Sigmoid(), 2 * FLOATS - 1, "[0, 1]"),
        (nn.Tanh(), None, None),
        (nn.Identity(), 1e6 * FLOATS, None),
        (nn.BatchNorm2d(3), 50 * FLOATS, None),
        (nn.Sigmoid(), 1.04 * FLOATS - 0.02, None),
        (nn.Softmax(1), FLOATS, None),
        (Apply(lambda x: Normal(x, x.exp(), validate_args=True).rsample().sigmoid()), 2 * FLOATS, None),
    ],
)
def test_a_generator_that_cannot_reach_the_data_is_named(last, data, reach):
    said = said_by(lambda: trainer_of(ending_in(last), data=data))
    said = [message for message in said if "CUDA graph" not in message]  # validate_args waits for a GPU
    assert [f"stay within {reach}" in message for message in said] == ([True] if reach else [])
