"""Scenarios that each rank of a group plays: python -m tests.support.two_ranks FOLDER SCENARIO..."""

import os
import signal
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import distributed as dist
from torch import nn

from fastgman import Config, DataError, RunError, SettingError, Stats, Trainer, load, register_aggregate, sweep
from fastgman.config.settings import AUGMENTATIONS
from fastgman.data.batches import Draws, Pass
from fastgman.data.feeds import Resident, Streamed
from fastgman.distributed.ranks import Ranks, side_channel
from fastgman.engine.step import Engine
from fastgman.method.augmentation import Augmentation
from fastgman.method.inputs import Inputs
from fastgman.models.state import Batch, initial_state
from fastgman.ops import Ops
from fastgman.reference import Reference
from fastgman.utils.devices import CPU, deterministic_mode

from .backends import feed_of, stats_of
from .common import (
    SMALL,
    assert_equal_states,
    assert_near,
    assert_same_changes,
    noise_images,
    small_spec,
    state_of,
)

# As a bare init_process_group() on a machine with a GPU, this has no backend for the CPU.
BACKEND = "cuda:gloo"


def ranks():
    return Ranks(dist.get_rank(), dist.get_world_size())


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, side_channel(dist.group.WORLD))
    return values


def without_running_statistics(state):
    return {name: tensor for name, tensor in state.items() if ".running_" not in name}


def assert_all_ranks_hold(state):
    for other in from_all(without_running_statistics(state)):
        assert_equal_states(without_running_statistics(state), other)


def trainer_in(out=None, data=None, **settings):
    data = noise_images() if data is None else data
    return Trainer(data, Config(**(SMALL | settings)), out, device="cpu", progress=False)


class JoinedDraws:
    """What all ranks draw, as one batch in which each discriminator has rank 0's images, then rank 1's."""

    def __init__(self, spec, size):
        self._batches = spec.config.batches
        self._each = [Draws(spec, feed_of(spec, CPU, ranks=Ranks(rank, size)), Ops(), rank) for rank in range(size)]

    def batch(self, *args):
        return Batch(*map(joined, zip(*(draws.batch(*args) for draws in self._each), strict=True)))

    def critic_pass(self, *args):
        return self._joined(Draws.critic_pass, *args)

    def generator_pass(self, *args):
        return self._joined(Draws.generator_pass, *args)

    def _joined(self, draw, update, batch, fake, *penalty):
        passes = []
        for rank, draws in enumerate(self._each):
            *share, fakes = (x if x is None else x.chunk(len(self._each))[rank] for x in (*batch, fake.flatten(0, 1)))
            passes.append(draw(draws, update, Batch(*share), fakes.unflatten(0, (self._batches, -1)), *penalty))
        real, fake, mix, augmentations = zip(*(each.inputs for each in passes), strict=True)
        augmentation = augmentations[0] and Augmentation(
            augmentations[0].kinds, joined([each.draws for each in augmentations], 2)
        )
        inputs = Inputs(joined(real, 1), joined(fake, 1), joined(mix, 1), augmentation)
        families = zip(*(each.masks for each in passes), strict=True)
        masks = [[joined(layer, 4) for layer in zip(*family, strict=True)] for family in families]
        return Pass(inputs, joined([each.labels for each in passes], 1), passes[0].penalty, masks)


def joined(shares, axis=0):
    return None if shares[0] is None else torch.cat(shares, axis)


def each_share_apart(generator, *inputs):
    shares = zip(*(tensor.chunk(ranks().size) for tensor in inputs), strict=True)
    return torch.cat([type(generator).forward(generator, *share) for share in shares])


def equals_the_reference(folder):
    register_aggregate("soft median", lambda losses, lam: losses.median() + lam * losses.var())
    for settings in (
        {"lam": "learned", "penalty": None},
        {"lam": 30.0, "aggregate": "harmonic", "penalty": "r1+r2", "diverse": True, "split_batch": False},
        {"objective": "wasserstein", "penalty": "gp", "update": "alternating", "critic_steps": 2},
        {"aggregate": "f-boost", "critic_steps": 2, "shape": (1, 24, 40)},
        {"objective": "relativistic", "conditional": True, "augment": AUGMENTATIONS, "mirror": True, "lam_lr": 0.1},
        {"aggregate": "soft median", "schedule": {"lr": [(0, 1e-3), (4, 0)], "penalty_weight": [(0, 0), (2, 1)]}},
    ):
        spec, size = small_spec(**settings), ranks().size
        config, start = spec.config, initial_state(spec)
        whole = replace(spec, config=replace(config, batch_size=size * config.batch_size))
        with deterministic_mode(CPU):
            engine = Engine(spec, feed_of(spec, CPU, ranks=ranks()), start, torch.float64, Ops(), ranks())
            reference = Reference(whole, feed_of(whole, CPU), start, torch.float64)
            reference._draws, generator = JoinedDraws(spec, size), reference._networks.generator
            generator.forward = partial(each_share_apart, generator)
            for _ in range(3):
                engine.step(), reference.step()
                for name, got, wanted in zip(Stats._fields, stats_of(engine), stats_of(reference), strict=True):
                    assert_near(got, wanted, 1e-9, name)
        states = map(without_running_statistics, (engine.state(), reference.state(), start))
        assert_same_changes(*states, 1e-6, floor=1e-11)
        assert_all_ranks_hold(engine.state())


def draws_apart(folder):
    spec, data = small_spec(), torch.arange(48.0)[:, None]
    feeds = Resident(data, spec.config, Ops(), ranks()), Streamed(data, spec.config, CPU, Ops(), ranks())
    feeds[1].prepare(0)
    resident, streamed = (torch.cat([feed.take(torch.tensor(update)) for update in range(2)]) for feed in feeds)
    assert torch.equal(resident, streamed)
    assert torch.equal(torch.cat(from_all(resident)).sort(0).values, data)
    draws, zero = Draws(spec, feeds[0], Ops(), ranks().rank), torch.tensor(0)
    for drawn in (
        draws.batch(zero, Batch(), 0).latents,
        draws.critic_pass(zero, Batch(torch.zeros(12)), torch.zeros(3, 4), None).masks[0][0],
    ):
        assert not torch.equal(*from_all(drawn))


def saves_and_resumes(folder):
    mine = folder / ("run" if ranks().rank == 0 else "elsewhere")  # as on a machine with a disk of its own
    labels = torch.arange(37) % 2
    data = torch.utils.data.TensorDataset(noise_images() // 2 + 127 * labels.byte().view(-1, 1, 1, 1), labels)
    trainer_in(mine, data).fit(3, **({"keep_every": 2, "evaluate_every": 2} if ranks().rank == 0 else {}))
    resumed = trainer_in(mine, data)
    assert resumed.steps == 3
    resumed.fit(4).step()
    if ranks().rank == 0:
        resumed.save()
    assert_equal_states(
        *(without_running_statistics(state_of(each)) for each in (resumed, trainer_in(None, data).fit(5)))
    )
    assert not (folder / "elsewhere").exists()
    assert load(folder / "run").steps == len((folder / "run/metrics.jsonl").read_text().splitlines()) == 5


def starts_own_modules_alike(folder):
    torch.manual_seed(ranks().rank)
    critic = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(256, 1))
    trainer = Trainer(noise_images(), Config(**SMALL), discriminators=[critic], device="cpu", progress=False)
    assert_all_ranks_hold(state_of(trainer.fit(2)))


def refuses_together(folder):
    rank = ranks().rank
    with pytest.raises(SettingError, match="differ in seed"):
        trainer_in(seed=rank)
    with pytest.raises(SettingError, match="same data"):
        trainer_in(data=noise_images(seed=rank))
    with pytest.raises(RunError if rank == 0 else DataError, match="missing"):
        trainer_in(data=folder / "missing" if rank else None)
    trainer_in(folder / "taken").fit(1)
    with pytest.raises(RunError, match="holds another run"):
        trainer_in(folder / "taken", lr=0.5)
    with pytest.raises(RunError, match="diverged"):
        trainer_in(folder / "wild", lr=1e30).fit(20)
    with pytest.raises(SettingError, match="same steps"):
        trainer_in().fit(1 + rank)
    with pytest.raises(SettingError, match="one shared folder"):
        sweep(None, ["gan"], folder / f"disk-{rank}", steps=1)
    with pytest.raises(SettingError, match="one process"):
        Trainer(backend="reference")
    own = Trainer(noise_images(), Config(**SMALL, seed=rank), progress=False, data_parallel=False).fit(1 + rank)
    assert from_all(own.steps) == [1, 2]


def stops_at_one_step(folder):
    trainer = trainer_in(folder / "stopped")
    advance = trainer._advance

    def interrupted():
        if ranks().rank == 1 and trainer.steps == 4:
            os.kill(os.getpid(), signal.SIGINT)
        return advance()

    trainer._advance = interrupted
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt if ranks().rank == 1 else RunError):
        trainer.fit(10**6)
    assert from_all(trainer.steps) == [load(folder / "stopped").steps] * 2


def resumes_a_conditional_run(folder):
    schedule = {"lr": [(0, 3e-3), (10, 0)], "lam": [(0, -1), (8, 2)]}
    config = Config(**SMALL, conditional=True, augment=("translation", "cutout"), mirror=True, schedule=schedule)
    trainer = partial(Trainer, noise_images(), labels=torch.arange(37) % 3, device="cpu", progress=False)
    trainer(config, folder / "classes").fit(2)
    resumed, unbroken = trainer(None, folder / "classes").fit(4), trainer(config).fit(4)
    assert_equal_states(*(without_running_statistics(state_of(each)) for each in (resumed, unbroken)))
    tuned = trainer(init_from=folder / ("classes" if ranks().rank == 0 else "unseen"))
    assert torch.equal(tuned.discriminators()[0].head.weight, resumed.discriminators()[0].head.weight)


def obeys_a_callback_on_one_rank(folder):
    last = ranks().rank == 1
    stopped = trainer_in().fit(50, callback=(lambda trainer, _: trainer.steps == 6) if last else None, callback_every=3)
    assert from_all(stopped.steps) == [6, 6]
    with pytest.raises(ZeroDivisionError if last else RunError):
        trainer_in(folder / "failed").fit(50, callback=lambda *_: 1 / (not last), callback_every=2)
    assert load(folder / "failed").steps == 2


def shares_a_sweep(folder):
    trained, original = [], Trainer.stepping
    Trainer.stepping = lambda self, *args: trained.append(self.config) or original(self, *args)
    variants = {"tame": Config(**SMALL), "wild": Config(**SMALL, lr=1e30)}
    result = sweep(noise_images(), variants, folder / "sweep", steps=4, seeds=3, device="cpu", progress=False)
    Trainer.stepping = original
    first, second = map(set, from_all(trained))
    assert (len(first), len(second), len(first | second)) == (3, 3, 6)
    assert (len(result.runs["tame"]), len(result.diverged), result.report.exists()) == (3, 3, True)
    alone = Trainer(noise_images(), Config(**SMALL, seed=1), device="cpu", progress=False, data_parallel=False)
    assert_equal_states(load(result.runs["tame"][1]).state, state_of(alone.fit(4)))


if __name__ == "__main__":
    dist.init_process_group(BACKEND)
    for scenario in sys.argv[2:]:
        globals()[scenario](Path(sys.argv[1]))
    dist.destroy_process_group()
