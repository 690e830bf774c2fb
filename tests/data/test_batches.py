import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastgman.data.batches import Draws
from fastgman.data.feeds import Resident, Streamed
from fastgman.models.state import Batch
from fastgman.ops import Ops, random
from tests.support.common import noise_images, small_spec


def draws(data=None, **settings):
    spec = small_spec(**settings)
    return Draws(spec, Resident(noise_images() if data is None else data, spec.config, Ops()), Ops())


def correlation(first, second):
    return abs(torch.corrcoef(torch.stack([first.flatten(), second.flatten()]).double())[0, 1])


def test_the_words_are_splitmix64s():
    words = torch.zeros(4, dtype=torch.int64)
    random.random_words(0, torch.tensor(0), words)  # the stream starts at 0, like the published one of seed 0
    assert [word % 2**64 for word in words[1:].tolist()] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


def test_chunks_do_not_show_in_the_words(monkeypatch):
    whole, chunked = torch.zeros(2, 100, dtype=torch.int64)
    random.random_words(5, torch.tensor(3), whole)
    monkeypatch.setattr(random, "_CPU_CHUNK", 7)
    random.random_words(5, torch.tensor(3), chunked)
    assert torch.equal(whole, chunked)


@given(st.integers(1, 300), st.integers(1, 120), st.integers(-(2**63), 2**63 - 1))
def test_every_image_is_used_once_an_epoch(total, count, key):
    steps = range(-(-2 * total // count))
    order = torch.cat([random.shuffled_indices(key, torch.tensor(step), count, total) for step in steps])
    first, second = order[: 2 * total].view(2, total)
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(total))
    assert total < 12 or not torch.equal(first, second)


def test_sorted_data_comes_out_mixed():
    order = random.shuffled_indices(1, torch.tensor(0), 60_000, 60_000)
    assert correlation(order, torch.arange(60_000)) < 0.02
    classes = order // 6000
    assert (classes[1:] == classes[:-1]).double().mean() == pytest.approx(0.1, abs=0.01)


def test_real_images_span_minus_one_to_one():
    data = torch.tensor([0, 255], dtype=torch.uint8).repeat(5, 1, 16, 8)
    assert draws(data).batch(torch.tensor(0), Batch(), 0).real.unique().tolist() == [-1, 1]


def test_latents_are_uniform_and_fresh_for_each_step_and_seed():
    def latents(step, seed):
        return draws(batch_size=200, latent_dim=100, seed=seed).batch(torch.tensor(step), Batch(), 0).latents

    first = latents(0, 0)
    assert torch.equal(first, latents(0, 0))
    assert (first.flatten().sort().values - torch.linspace(-1, 1, first.numel())).abs().max() < 0.016
    for other in (latents(1, 0), latents(0, 1), first.roll(1)):
        assert correlation(first, other) < 0.02


def test_each_discriminator_drops_at_its_own_rate_and_independently():
    source = draws(batch_size=200, dropout=(0.3, 0.7))

    def masks(update):
        return source.critic_pass(torch.tensor(update), Batch(torch.zeros(600)), torch.zeros(3, 200), None).masks[0]

    shallow, deep = (mask.clone() for mask in masks(0))
    assert shallow.double().flatten(1).mean(1).tolist() == pytest.approx([0.7, 0.5, 0.3], abs=0.005)
    later = masks(1)[0]
    pairs = [(shallow[0], shallow[1]), (shallow[0], later[0]), (shallow[0, 0], deep[0]), shallow[0].chunk(2)]
    assert all(correlation(*pair) < 0.015 for pair in pairs)


@pytest.mark.parametrize("streamed", [False, True])
def test_mirroring_flips_half_of_the_images_anew_in_each_epoch_and_labels_stay_with_them(streamed):
    config = small_spec(mirror=True, discriminators=1, batch_size=400).config
    labels = torch.arange(400)
    data = torch.stack([labels, -torch.ones(400)], 1).view(400, 1, 1, 2)
    feed = Resident(data, config, Ops(), labels=labels)
    if streamed:
        feed = Streamed(data, config, data.device, Ops(), labels=labels)
    feed.prepare(0)
    flipped = torch.zeros(2, 400)
    for epoch, update in enumerate(torch.arange(2)):
        images, taken = feed.take(update).view(400, 2), feed.take_labels(update)
        assert torch.equal(images, Resident(data, config, Ops()).take(update).view(400, 2))
        assert torch.equal(images.amax(1), taken)
        flipped[epoch, taken] = (images[:, 0] == -1).float()
    assert flipped.mean(1).tolist() == pytest.approx([0.5, 0.5], abs=0.08)
    assert correlation(*flipped) < 0.15
