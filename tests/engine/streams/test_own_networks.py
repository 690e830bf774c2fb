"""Users' networks on several streams, checked without a GPU."""

from itertools import combinations

import pytest
from torch import nn

from fastgman import Config, Trainer
from fastgman.engine.custom.independence import streams_of_passes
from fastgman.utils.devices import CPU
from tests.engine.custom import zoo
from tests.engine.custom.zoo import LATENT, ZOO, conv, discriminator_with
from tests.support.common import noise_images
from tests.support.streams import watched_step


def spec_of(generator, discriminators, **settings):
    config = Config(**{"latent_dim": LATENT, "batch_size": 2, "width": 16, "penalty": None} | settings)
    return Trainer(
        noise_images(8, channels=3),
        config,
        generator=generator,
        discriminators=discriminators,
        device=CPU,
        progress=False,
    )._spec


def sharing(layer):
    return [discriminator_with(layer), discriminator_with(layer)]


@pytest.mark.parametrize(
    ("members", "streams"),
    [
        (lambda: [discriminator_with(*zoo.blurs(), nn.Dropout()), discriminator_with(conv())], [3, 3, 6]),
        (lambda: sharing(conv()), [3, 3, 6]),
        (lambda: [discriminator_with(nn.BatchNorm2d(4)), discriminator_with(conv())], [1, 3, 4]),
        (lambda: [discriminator_with(nn.utils.spectral_norm(conv())), discriminator_with(conv())], [1, 3, 4]),
        (lambda: [discriminator_with(zoo.ReboundBufferNorm(conv())), discriminator_with(conv())], [1, 3, 4]),
        (lambda: [discriminator_with(zoo.FrozenParameterNorm(conv())), discriminator_with(conv())], [1, 3, 4]),
        (lambda: [discriminator_with(zoo.MaxNorm(4, 4, 1)), discriminator_with(conv())], [1, 3, 4]),
        (lambda: sharing(nn.BatchNorm2d(4)), [1, 1, 1]),
        (lambda: sharing(zoo.ReboundBufferNorm(conv())), [1, 1, 1]),
    ],
    ids=["pure", "tied", "batch norm", "spectral", "rebound", "frozen", "max norm", "one norm", "one rebound"],
)
def test_passes_share_a_stream_only_where_one_changes_what_another_uses(members, streams):
    spec = spec_of(None, members(), penalty="gp")
    first, second = streams_of_passes(spec, CPU)
    assert [len(set(first)), len(set(second)), len({*first, *second})] == streams
    assert watched_step(spec).faults() == []


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DCGAN", {"penalty": "r1+r2", "augment": "translation"}),
        ("hand-written norms", {"update": "alternating", "critic_steps": 2}),
        ("frozen, tied and shared weights", {"aggregate": "p-boost", "split_batch": False}),
    ],
)
def test_own_generators_and_discriminators_are_free_of_races(name, settings):
    assert watched_step(spec_of(*ZOO[name](), **settings)).faults() == []


def test_all_passes_overlap_and_the_generator_waits_for_no_weight_gradient():
    watcher = watched_step(spec_of(None, [discriminator_with(nn.Softplus()) for _ in range(3)]))
    forward = [call for call in watcher.calls if call.label == "aten.softplus.default"]
    backward = [call for call in watcher.calls if call.label == "aten.softplus_backward.default"]
    assert (len(forward), len(backward)) == (6, 9)  # the fakes' gradient, and then each pass's for the weights
    assert all(a.overlaps(b) for calls in (forward, backward[:3], backward[3:]) for a, b in combinations(calls, 2))
    last = [call for call in watcher.calls if call.label == "project_gradient"][-1]
    assert all(last.overlaps(call) for call in backward[3:])
