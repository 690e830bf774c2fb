"""What only a GPU shows: that real CUDA graphs do what the uncaptured step does."""

import pytest
import torch
from torch import nn

from bench.workloads import WORKLOADS, images_for
from fastgman import Config, Trainer
from fastgman.engine import graph
from fastgman.functional import soft_mean, squashed_log_loss
from tests.support.backends import uncaptured
from tests.support.common import SMALL, assert_equal_states, assert_near, noise_images, seeded, small_trainer, state_of
from tests.support.digits import assert_looks_like_digits

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:the step runs without a CUDA graph")]
backends = pytest.mark.parametrize("backend", ["triton", "torch"])


def trainer_for(workload, backend):
    return Trainer(images_for(WORKLOADS[workload]), WORKLOADS[workload].config, backend=backend, progress=False)


@backends
@pytest.mark.parametrize("workload", ["mnist", "mnist-diverse", "default"])
def test_100_replays_equal_100_uncaptured_steps(workload, backend):
    with uncaptured():
        wanted = trainer_for(workload, backend).fit(100)
    assert_equal_states(state_of(trainer_for(workload, backend).fit(100)), state_of(wanted))


@backends
def test_a_step_is_one_replay_and_never_waits_for_the_device(backend):
    trainer = trainer_for("mnist", backend).fit(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    copying_the_stats = {"clone", "copy_", "empty_strided", "empty_like", "empty"}
    views = {"split", "split_with_sizes", "as_strided", "unbind", "select"}
    ops = {event.name.removeprefix("aten::") for event in profile.events() if event.name.startswith("aten::")}
    assert ops <= copying_the_stats | views


def test_each_replay_draws_afresh_and_keeps_earlier_stats():
    trainer = small_trainer(lr=1e-30, lam=1)  # the weights stand still, so only the draws can change the values
    stats = [trainer.step() for _ in range(5)]
    assert len({tuple(each.values.tolist()) for each in stats}) == 5


@backends
def test_own_batches_and_sampling_between_replays(backend):
    def run():
        trainer, source = small_trainer(backend=backend), seeded()
        for own_real, own_latents in [(1, 1), (0, 0), (1, 0), (1, 1), (0, 1), (0, 0), (1, 0)]:
            real, latents = torch.rand(12, 1, 16, 16, generator=source), torch.rand(12, 8, generator=source).cuda()
            trainer.step(real if own_real else None, latents if own_latents else None)
            trainer.sample(3)
        return state_of(trainer)

    with uncaptured():
        wanted = run()
    assert_equal_states(run(), wanted)


def test_own_modules_with_spectral_norm_and_dropout_take_a_second_graph():
    critic = nn.Sequential(nn.Flatten(), nn.utils.spectral_norm(nn.Linear(256, 8)), nn.Dropout(), nn.Linear(8, 1))

    def run():
        trainer = Trainer(noise_images(), Config(**SMALL, penalty="gp"), discriminators=[critic], progress=False).fit(3)
        trainer.step(torch.zeros(4, 1, 16, 16))
        return state_of(trainer.fit(6))

    with uncaptured():
        wanted = run()
    assert_equal_states(run(), wanted)


def test_the_public_ops_run_in_a_users_own_graph():
    logits, results = torch.zeros(5, 20, device="cuda"), {}

    def step():
        inputs = logits.detach().requires_grad_(), torch.ones((), device="cuda", requires_grad=True)
        values = -squashed_log_loss(inputs[0], False, 0.01)
        mean = soft_mean(values, inputs[1], "harmonic") + soft_mean(values, 2.0)
        results["all"] = torch.cat([t.flatten() for t in (mean.detach(), *torch.autograd.grad(mean, inputs))])

    replay = graph.capture(step)
    replayed = results["all"]
    logits.normal_()
    replay()
    step()
    assert_near(replayed, results["all"], 1e-6)


def test_the_defaults_learn_the_digits():
    trainer = Trainer(backend="triton", progress=False).fit(1500)
    assert_looks_like_digits(trainer.sample(1000, seed=0))
