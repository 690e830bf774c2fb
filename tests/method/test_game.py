"""Objectives, penalties, boosting and the order of updates, against values that do not come from fastgman."""

import math

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fastgman import Config, Trainer
from fastgman.method.objectives import OBJECTIVES
from fastgman.models.state import ADAM_MEAN, Batch, initial_state
from tests.support.backends import BACKENDS, after_one_step, stats_of
from tests.support.common import assert_near, noise_images, seeded, small_spec, small_trainer, state_of

backends = pytest.mark.parametrize("backend", ["auto", "reference"])
E = math.e


def softplus(x):
    return math.log1p(math.exp(x))


def linear(weight, bias=0.0):
    layer = nn.Linear(len(weight), 1)
    layer.weight.data, layer.bias.data = torch.tensor([weight]), torch.tensor([bias])
    return layer


def play(real, fake, **settings):
    """Returns V, L and F."""
    real, fake = torch.tensor(real), torch.tensor(fake)
    game = small_spec(discriminators=len(real), epsilon=0, **settings).new_game(real)
    values = game.values(real, fake)
    outcome = game.outcome(real, fake, values, torch.tensor(0.0))
    return values, outcome.losses, outcome.aggregate


MINIMAX = -(softplus(-2) + softplus(0)) / 2 - (softplus(1) + softplus(-3)) / 2
BY_HAND = {  # V and L for r = (2, 0) and f = (1, -3)
    "minimax": (MINIMAX, MINIMAX),
    "nonsaturating": (MINIMAX, (softplus(-1) + softplus(3)) / 2),
    "wasserstein": (2, 2),
    "hinge": (-0.5 - 1, 1),
    "least-squares": (-1 - 5, 8),
    "relativistic": (-(softplus(-1) + softplus(-3)) / 2, (softplus(1) + softplus(3)) / 2),
    "kl": (1 - (1 + E**-4) / 2,) * 2,
    "reverse-kl": (-(E**-2 + 1) / 2 + 2,) * 2,
    "pearson": (1 - (1.25 - 0.75) / 2,) * 2,
    "hellinger": (1 - (E**-2 + 1) / 2 - (E + E**-3) / 2 + 1,) * 2,
}


@pytest.mark.parametrize("objective", OBJECTIVES.built_in)
def test_each_objective_by_hand(objective):
    values, losses, _ = play([[2.0, 0]], [[1.0, -3]], objective=objective)
    assert (values.item(), losses.item()) == pytest.approx(BY_HAND[objective])


def test_hypervolume_by_hand():
    fake = torch.tensor([[0.0], [3.0]], requires_grad=True)  # L = 1 and 4, so η = 6
    game = small_spec(discriminators=2, objective="least-squares", aggregate="hypervolume").new_game(fake)
    loss = game.outcome(fake.detach(), fake, torch.zeros(2), torch.tensor(0.0)).minimised
    assert loss.item() == pytest.approx(-math.log(5 * 2))
    assert torch.autograd.grad(loss, fake)[0].flatten().tolist() == pytest.approx([-2 / 5, 4 / 2])  # η is held


@backends
@pytest.mark.parametrize(
    ("penalty", "paid", "pull"), [("gp", 2 * (5 - 1) ** 2, 2 * 2 * 4 / 5), ("r1", 25, 2), ("r1+r2", 50, 4)]
)
def test_a_linear_critic_pays_the_closed_form_penalty(backend, penalty, paid, pull):
    """∇ℓ is the weight w = (3, 4) everywhere, and the penalty's gradient is `pull` times w."""
    config = Config(objective="wasserstein", penalty=penalty, penalty_weight=2, batch_size=3, latent_dim=2)
    generator = nn.Linear(2, 2, bias=False)
    trainer = Trainer(torch.ones(9, 2), config, generator=generator, discriminators=[linear([3.0, 4])], backend=backend)
    stats = trainer.step(latents=torch.zeros(3, 2))  # reals are (1, 1) and fakes (0, 0), so -∂V/∂w = (-1, -1)
    assert (stats.values.item(), stats.penalties.item()) == pytest.approx((7, paid))
    assert state_of(trainer)["adam_mean.discriminators.0.weight"][0].tolist() == pytest.approx(
        [3 * pull - 1, 4 * pull - 1]
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("penalty", "paid"), [("gp", 2 * (3 - 1) ** 2), ("r1", 9), ("r1+r2", 18)])
def test_the_bank_made_linear_pays_the_closed_form_penalty(backend, penalty, paid):
    """One tap a layer carries pixel (0, 0) to the head, and a bias keeps its ReLU open: ∂ℓ/∂pixel = 0.5·2·3."""
    spec = small_spec(discriminators=1, dropout=None, penalty=penalty, penalty_weight=2)
    state = {name: tensor * ("discriminators" not in name) for name, tensor in initial_state(spec).items()}
    state["discriminators.0.conv0.weight"][0, 0, 1, 1], state["discriminators.0.conv0.bias"][0] = 0.5, 1
    state["discriminators.0.conv1.weight"][0, 0, 1, 1], state["discriminators.0.head.weight"][0, 0] = 2, 3
    assert stats_of(after_one_step(backend, spec, state)).penalties.item() == pytest.approx(paid)


@pytest.mark.parametrize(("backend", "dtype"), [("reference", torch.float32), ("engine", torch.bfloat16)])
@pytest.mark.parametrize(("penalty", "paid"), [("gp", 10), ("r1+r2", 0)])
def test_an_all_zero_critic_has_finite_gradients(backend, dtype, penalty, paid):
    spec = small_spec(objective="wasserstein", penalty=penalty)
    state = {name: tensor * ("discriminators" not in name) for name, tensor in initial_state(spec).items()}
    run = after_one_step(backend, spec, state, dtype)
    assert stats_of(run).penalties.tolist() == [paid] * 3
    assert all(tensor.isfinite().all() for tensor in run.state().values())


@backends
@pytest.mark.parametrize("aggregate", ["f-boost", "p-boost"])
def test_two_steps_of_boosting_by_hand(backend, aggregate):
    """The real sample is 1 and the fake -1. Discriminator 1 is right on both with h = ±1/2, and 2 wrong with h = ∓4/5.

    Step 1: the margins are 0, so α = 4·(1/2, -4/5)/2 = (1, -1.6), no expert errs, and the booster's logit is 0.
    Step 2: the margins are (0.5, 1.78), so discriminator 2 heeds each sample by σ(-0.5), the booster's logit is ±1.14,
    and α moves by (4/√2)·(σ(-0.5)/2, -0.8·σ(-1.78)) = (0.533923, -0.326520).
    """
    generator = nn.Linear(1, 1, bias=False)
    nn.init.ones_(generator.weight)
    critics = [linear([math.log(3)]), linear([-math.log(9)])]
    config = Config.preset(aggregate, batch_size=1, latent_dim=1, epsilon=0, lr=1e-12)
    trainer = Trainer(torch.ones(1, 1), config, generator=generator, discriminators=critics, backend=backend)
    values = [2 * math.log(0.75), 2 * math.log(0.1)]
    for alpha, booster, heed in (([1, -1.6], 0, 0.5), ([1.533923, -1.926520], 1.14, 0.377541)):
        stats, state = trainer.step(latents=-torch.ones(1, 1)), state_of(trainer)
        assert stats.values.tolist() == pytest.approx(values)
        assert stats.aggregate.item() == pytest.approx(-2 * softplus(-booster) if aggregate == "f-boost" else values[0])
        assert state["booster.alpha"].tolist() == pytest.approx(alpha, rel=1e-5)
        assert state["booster.log_v"].tolist() == [0, 0]
        gradients = [state[f"{ADAM_MEAN}discriminators.{i}.weight"].item() for i in range(2)]
        assert gradients == pytest.approx([0.5 * -2 * 0.25, heed * -2 * 0.9], rel=1e-5)


def test_the_booster_clips_alpha_and_demotes_experts_that_err():
    booster = small_spec(aggregate="f-boost", discriminators=2, epsilon=0).new_game(torch.zeros(())).booster
    booster.alpha.copy_(torch.tensor([1.0, 1.9]))
    sure = 100.0  # a vote of ±1. The margins are (1, -1, -1, -1) for expert 1 and (2.9, 0.9, 0.9, 0.9) for expert 2.
    booster.learn(
        torch.tensor([[sure, -sure], [sure, sure]]), torch.tensor([[sure, sure], [-sure, -sure]]), torch.tensor(1)
    )
    assert booster.log_v.tolist() == [-0.75, 0]
    assert booster.alpha.tolist() == pytest.approx([1 + 0.268941 - 3 * 0.731059, 2], rel=1e-5)


@backends
@pytest.mark.parametrize(
    ("update", "critic_steps", "met", "final"),
    [
        ("simultaneous", 1, 1, 1.25),
        ("alternating", 1, 1.25, 1.25),
        ("simultaneous", 3, 1.5, 1.6),
        ("alternating", 3, 1.6, 1.6),
    ],
)
def test_the_order_of_updates_the_critics_rate_and_clipping(backend, update, critic_steps, met, final):
    """Reals are 1 and fakes 0, so V is the critic's weight, which each update raises by its rate up to the clip."""
    settings = {"update": update, "critic_steps": critic_steps, "discriminator_lr": 0.25, "lr": 0.01, "clip": 1.6}
    config = Config(objective="wasserstein", batch_size=2, latent_dim=1, **settings)
    generator = linear([0.0])
    trainer = Trainer(torch.ones(5, 1), config, generator=generator, discriminators=[linear([1.0])], backend=backend)
    assert trainer.step().values.item() == pytest.approx(met)
    assert trainer.discriminators()[0].weight.item() == pytest.approx(final)
    assert trainer.generator(ema=False).bias.item() == pytest.approx(0.01)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rate", [{"discriminator_lr": 0.01}, {"schedule": {"lr": [(0, 0.03), (9, 0)]}}])
@pytest.mark.parametrize(("size", "share"), [((56, 56), 1), ((24, 40), 16 / 60)])
def test_a_heads_rate_falls_with_the_pixels_of_the_smallest_map(backend, rate, size, share):
    """Adam's first step is the rate."""
    spec = small_spec((1, *size), diverse=True, conditional=True, **rate)
    start = initial_state(spec)
    state = after_one_step(backend, spec, start).state()
    for name in filter(lambda name: name.startswith("discriminators"), start):
        wanted = 0.01 * share if ".head." in name else 0.01
        assert float((state[name] - start[name]).abs().max()) == pytest.approx(wanted, rel=1e-3), name


def test_a_size_that_halves_badly_does_not_saturate_the_discriminators():
    """The smallest map is 4×128."""
    specks = 255 * (noise_images(8) > 240).byte().repeat(1, 1, 1, 32)
    trainer = Trainer(specks, Config(image_size=(16, 512), discriminators=1, batch_size=2), progress=False)
    assert min(trainer.step().signal for _ in range(6)) > 0.05


@backends
def test_each_critic_step_gets_a_new_batch(backend):
    seen = []
    critic = linear([1.0])
    critic.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten().tolist()))
    config = Config(objective="wasserstein", critic_steps=3, batch_size=2, latent_dim=1)
    trainer = Trainer(
        torch.arange(6.0)[:, None],
        config,
        generator=linear([1.0]),
        discriminators=[critic],
        backend=backend,
        device="cpu",
    )
    seen.clear()
    trainer.step()
    assert sorted(value for batch in seen[::2] for value in batch) == [0, 1, 2, 3, 4, 5]
    assert len({tuple(fakes) for fakes in seen[1::2]}) == 3
    trainer.step(real=torch.arange(10.0, 16)[:, None])
    assert seen[6::2] == [[10, 11], [12, 13], [14, 15]]


def test_a_narrow_discriminator_costs_its_own_arithmetic():
    def operations(count, diverse):
        trainer = small_trainer(backend="torch", width=64, discriminators=count, diverse=diverse, split_batch=False)
        with FlopCounterMode(display=False) as counter:
            trainer._backend._step(Batch())
        return counter.get_total_flops()

    # What the fourth discriminator adds: in the paper's mix it has a quarter of the widths.
    base, quartered = (operations(4, diverse) - operations(3, diverse) for diverse in (False, True))
    assert 0 < quartered < base / 8


class Unmoved(nn.Module):
    """N(0, 1), whatever its optimiser does."""

    def __init__(self):
        super().__init__()
        self.idle = nn.Parameter(torch.zeros(()))

    def forward(self, latents):
        return torch.randn_like(latents) + 0 * self.idle


def jensen_shannon(shift, spread):
    x = torch.linspace(-12, 12, 24001, dtype=torch.float64)
    p, q = (torch.distributions.Normal(*moments).log_prob(x).exp() for moments in ((shift, spread), (0.0, 1.0)))
    return float(torch.trapezoid(p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log(), x) / 2)


SHIFT, SPREAD, GP_WEIGHT = 0.7, 0.85, 10.0
VARIANCE = SPREAD**2
DIVERGENCES = {  # between the data, N(SHIFT, VARIANCE), and N(0, 1); the unequal variances tell the two KLs apart
    "kl": (VARIANCE + SHIFT**2 - 1) / 2 - math.log(SPREAD),
    "reverse-kl": ((1 + SHIFT**2) / VARIANCE - 1) / 2 + math.log(SPREAD),
    "pearson": math.exp(SHIFT**2 / (2 - VARIANCE)) / math.sqrt(VARIANCE * (2 - VARIANCE)) - 1,
    "hellinger": 2 - 2 * math.sqrt(2 * SPREAD / (1 + VARIANCE)) * math.exp(-(SHIFT**2) / (4 * (1 + VARIANCE))),
    "minimax": 2 * jensen_shannon(SHIFT, SPREAD),  # less log 4
    # W is SHIFT to six digits. A slope a scores a·W - weight·(a - 1)², so the best one overshoots by W / (2·weight).
    "wasserstein": SHIFT * (1 + SHIFT / (2 * GP_WEIGHT)),
}


@pytest.mark.parametrize("objective", DIVERGENCES)
def test_a_trained_critic_measures_the_divergence_of_two_gaussians(objective):
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(1, 16), nn.Softplus(), nn.Linear(16, 1))
    critic[2].weight.data = 0.1 * critic[0].weight.data.T  # rising: the penalty makes a falling critic a local optimum
    penalty = "gp" if objective == "wasserstein" else None
    config = Config(
        objective=objective,
        epsilon=0,
        penalty=penalty,
        penalty_weight=GP_WEIGHT,
        batch_size=2048,
        latent_dim=1,
        lr=0.02,
        betas=(0.9, 0.99),
    )
    data = SHIFT + SPREAD * torch.randn(200_000, 1, generator=seeded())
    trainer = Trainer(data, config, generator=Unmoved(), discriminators=[critic], progress=False).fit(400)
    value = torch.cat([trainer.step().values for _ in range(100)]).mean() + math.log(4) * (objective == "minimax")
    assert_near(value, torch.tensor(DIVERGENCES[objective]), 0.05)


@pytest.mark.parametrize(
    ("objective", "accuracy"), [("minimax", 5 / 8), ("least-squares", 6 / 8), ("wasserstein", 7 / 8)]
)
def test_accuracy_counts_logits_on_the_right_side_of_the_objectives_boundary(objective, accuracy):
    """The boundaries are 0, 1/2 and the middle of the two means, which is 1.3."""
    config = Config(objective=objective, batch_size=4, latent_dim=1)
    trainer = Trainer(torch.ones(4, 1), config, generator=linear([1.0]), discriminators=[linear([1.0])])
    stats = trainer.step(torch.tensor([[1.0], [2], [2], [3.4]]), torch.tensor([[-0.4], [0.4], [1], [1]]))
    assert (stats.real_logits.item(), stats.fake_logits.item()) == pytest.approx((2.1, 0.5))
    assert stats.accuracy.item() == accuracy
