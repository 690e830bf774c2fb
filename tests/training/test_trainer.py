import pytest
import torch

from fastgman import Config, SettingError, Trainer
from fastgman.config.presets import PRESETS
from fastgman.functional import squashed_log_loss
from tests.support.common import (
    assert_equal_states,
    assert_near,
    noise_images,
    seeded,
    small_trainer,
    state_of,
)
from tests.support.digits import assert_looks_like_digits

backends = pytest.mark.parametrize("backend", ["auto", "reference"])


def own_batch():
    return torch.rand(12, 1, 16, 16, generator=seeded()) * 2 - 1, torch.rand(12, 8, generator=seeded(1)) * 2 - 1


def test_a_small_run_learns_all_ten_digits():
    trainer = Trainer(config=Config(width=32, discriminators=2, batch_size=16, lr=2e-3), progress=False)
    with pytest.raises(AssertionError):
        assert_looks_like_digits(trainer.sample(500, seed=0))
    assert_looks_like_digits(trainer.fit(2000).sample(500, seed=0))


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_trains(preset):
    trainer = Trainer(noise_images(), Config.preset(preset, width=16, batch_size=2), progress=False)
    stats = trainer.fit(2).step()
    assert trainer.steps == 3
    assert stats.values.shape == (trainer.config.discriminators,)
    assert all(tensor.isfinite().all() for tensor in stats)


@backends
def test_an_own_batch_is_split_discriminator_major_and_the_copies_are_the_networks(backend):
    trainer = small_trainer(backend=backend, dropout=None, precision="fp32").fit(2)
    real, latents = own_batch()
    fake = trainer.generator(ema=False).train()(latents)
    wanted = [
        -squashed_log_loss(network(x), True) - squashed_log_loss(network(y), False)
        for network, x, y in zip(trainer.discriminators(), real.chunk(3), fake.chunk(3), strict=True)
    ]
    assert_near(trainer.step(real=real, latents=latents).values, torch.stack(wanted), 1e-5)


def test_fit_counts_steps_in_all_and_equals_single_steps():
    stepped = small_trainer()
    stats = [stepped.step() for _ in range(5)]
    assert not torch.equal(stats[0].values, stats[1].values)
    assert_equal_states(state_of(small_trainer().fit(2).fit(5).fit(3)), state_of(stepped))


def test_the_seed_decides_the_run_and_the_global_generator_is_left_alone():
    before = torch.get_rng_state()
    first, again, other = (small_trainer(seed=seed).fit(3).sample(4, seed=0) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


def test_sampling_and_copies_do_not_disturb_training():
    trainer = small_trainer().fit(2)
    samples = trainer.sample(5, seed=0)
    for network in (trainer.generator(), trainer.generator(ema=False), *trainer.discriminators()):
        assert type(network) is torch.nn.Sequential
        next(network.parameters()).detach().zero_()
    assert torch.equal(trainer.sample(5, seed=0), samples)
    assert not torch.equal(trainer.sample(5), trainer.sample(5))
    assert_equal_states(state_of(trainer.fit(4)), state_of(small_trainer().fit(4)))


def test_a_sample_does_not_depend_on_the_rest_of_its_batch():
    trainer = small_trainer().fit(3)
    few, many = trainer.sample(1, seed=3), trainer.sample(600, seed=3)
    assert (many.shape, many.dtype) == ((600, 1, 16, 16), torch.uint8)
    assert torch.equal(few, many[:1])
    assert len(many.flatten(1).unique(dim=0)) == 600


def test_the_averaged_generator_has_statistics_that_fit_it():
    trainer = small_trainer(ema=2.0, lr=0.01).fit(20)
    latents = torch.rand(4000, 8, generator=seeded()) * 2 - 1
    assert_near(trainer.generator()(latents), trainer.generator().train()(latents), 0.1)
    assert not torch.equal(trainer.generator().project.weight, trainer.generator(ema=False).project.weight)


@backends
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_change_nothing(backend, mode):
    def run():
        trainer = small_trainer(backend=backend, precision="fp32").fit(2)
        trainer.step(*own_batch())
        return state_of(trainer) | {"samples": trainer.sample(2, seed=0)}

    with mode():
        got = run()
    assert_equal_states(got, run())


def test_the_progress_bar_shows_rate_time_left_f_and_lam(capsys):
    Trainer(noise_images(), Config(width=16, batch_size=2)).fit(3)
    last = capsys.readouterr().err.split("\r")[-1]
    for part in ("3/3", "<00:00", "step", "F=", "λ=0.1"):
        assert part in last


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: small_trainer(backend="cuda"), "backend must be one of 'auto', 'triton', 'torch', 'reference'"),
        (lambda: Trainer(device="cuda:99"), "device must be one of 'cpu'"),
        (lambda: Trainer(config={"lr": 1}), "config must be a fastgman.Config"),
        (lambda: small_trainer().fit(-1), "steps must be"),
        (lambda: small_trainer().sample(0), "count must be"),
        (lambda: small_trainer().step(own_batch()[0][:4]), r"real must be .* \(12, 1, 16, 16\); got .* \(4, 1"),
        (lambda: small_trainer().step(noise_images(12)), "real must be a floating-point"),
        (lambda: small_trainer().step(noise_images(12).float()), r"about \[-1, 1\]; it reaches 255"),
        (lambda: small_trainer().step(latents=own_batch()[1] * torch.nan), "latents must be finite"),
    ],
)
def test_a_bad_argument_is_refused(call, message):
    with pytest.raises(SettingError, match=message):
        call()
