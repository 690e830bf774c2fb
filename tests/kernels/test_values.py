"""Each kernel against its twin in float64: on the GPU if there is one, else in Triton's interpreter."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastgman import register_aggregate
from fastgman.data.batches import new_masks
from fastgman.distributed.ranks import ALONE, Ranks
from fastgman.engine.dispatch.availability import load_kernel
from fastgman.kernels import log_loss as log_loss_module
from fastgman.method.aggregates import AGGREGATES
from fastgman.method.objectives import OBJECTIVES
from fastgman.method.stats import Stats
from fastgman.models.layers import Layer
from fastgman.models.spec import AdamSpec
from fastgman.ops import Ops
from fastgman.ops.losses import GeneratorSide
from fastgman.ops.optimiser import AdamBuffers
from tests.kernels import planted
from tests.support import strategies
from tests.support.common import DEVICE, assert_near, noise_images, seeded, small_spec
from tests.support.oracles import check_log_loss, check_soft_mean

TWINS = Ops()
keys, steps = st.integers(-(2**63), 2**63 - 1), st.sampled_from([0, 1, 12_000, 2**33])
interpreted = pytest.mark.skipif(DEVICE.type == "cuda", reason="checks the interpreter's fixture")


@given(strategies.logits(), st.booleans(), strategies.epsilons, st.sampled_from([torch.float32, torch.float16]))
def test_log_loss(logits, real, epsilon, dtype):
    check_log_loss(load_kernel("log_loss"), logits.to(DEVICE, dtype), real, epsilon)


@given(strategies.values(), strategies.lams, strategies.kinds)
def test_soft_mean(values, lam, kind):
    check_soft_mean(load_kernel("soft_mean"), values.to(DEVICE), lam, kind)


@given(keys, steps, st.sampled_from([1, 7, 1024, 2501]))
def test_uniform(key, step, count):
    got = load_kernel("uniform")(key, torch.tensor(step, device=DEVICE), (count,))
    assert torch.equal(got.cpu(), TWINS.uniform(key, torch.tensor(step), (count,)))


@given(st.lists(keys, min_size=2, max_size=2), steps, st.lists(st.integers(0, 255), min_size=1, max_size=3))
@example([1, 2], 3, [0, 1, 127, 128, 129, 255])
def test_dropout_masks(both, step, levels):
    def masks(op, device):
        drop = torch.tensor(levels, dtype=torch.uint8, device=device)
        out = new_masks((Layer(1, 13, (8, 8)), Layer(13, 5, (4, 4))), drop, 2, 3)
        op(torch.tensor(both, device=device), torch.tensor(step, device=device), drop, out)
        return torch.cat([mask.flatten() for mask in out]).cpu()

    assert torch.equal(masks(load_kernel("dropout_masks"), DEVICE), masks(TWINS.dropout_masks, "cpu"))


@settings(max_examples=12)
@given(keys, steps, st.sampled_from([1, 2, 97]), st.sampled_from([ALONE, Ranks(2, 3)]), st.booleans(), st.booleans())
def test_gather(key, step, total, ranks, pixels, channels_last):
    data = noise_images(total, 3, 20) if pixels else torch.randn(total, 3, 2, 2, generator=seeded())
    data = data.contiguous(memory_format=torch.channels_last) if channels_last else data
    for source, mirror in ((data, False), (data, True), (torch.arange(total), False)):
        got = load_kernel("gather")(key, torch.tensor(step, device=DEVICE), source.to(DEVICE), 3, ranks, mirror)
        for device in {DEVICE.type, "cpu"}:
            wanted = TWINS.gather(key, torch.tensor(step, device=device), source.to(device), 3, ranks, mirror)
            assert torch.equal(got.cpu(), wanted.cpu())


@pytest.mark.parametrize("points", [2, 300])
def test_interpolate(points):
    steps, values = 10 + 7 * torch.arange(points), torch.randn(points, generator=seeded())
    for step in (0, 10, 13, 17, 1500, 2**33):
        out = torch.zeros((), device=DEVICE)
        load_kernel("interpolate")(steps.to(DEVICE), values.to(DEVICE), torch.tensor(step, device=DEVICE), out)
        assert out.item() == pytest.approx(np.interp(step, steps, values), abs=1e-6)


@pytest.mark.parametrize(
    ("objective", "aggregate"),
    [
        (name, each)
        for name in OBJECTIVES.built_in
        for each in strategies.aggregates_for(name)
        if not AGGREGATES[each].boosts
    ]
    + [("hinge", "own")],
)
def test_loss(objective, aggregate):
    register_aggregate(
        "own", lambda losses, lam: (losses * (lam + torch.arange(len(losses), device=lam.device))).square().mean()
    )
    for count, batch, lam, epsilon in ((1, 1, 0, 0.0), (3, 7, "learned", 0.01), (33, 21, -2.0, 0.2)):
        spec = small_spec(objective=objective, aggregate=aggregate, discriminators=count, lam=lam, epsilon=epsilon)
        real, fake = 2 * torch.randn(count, 2, batch, generator=seeded(batch)).transpose(0, 1)
        fake[-1], real[-1] = fake[0], real[0]  # a tie
        samples, results = torch.randn(3, 1700, generator=seeded()).T + 1, []
        for op, like in ((load_kernel("loss"), torch.zeros((), device=DEVICE)), (TWINS.loss, torch.zeros(()).double())):
            s, g, stats = (
                like.new_full(shape, 7) for shape in ((count, 2, batch), (count, batch), (Stats.row_length(count),))
            )
            without_penalties = Stats.unpacked(stats)._replace(penalties=stats[:0])
            side = GeneratorSide(like - 0.5, samples.to(like), g, like + 7, without_penalties)
            op(spec.new_game(like), real.to(like), fake.to(like), s, side)
            results.append({"s": s, "g": g, "Λ": side.d_raw_lam} | Stats.unpacked(stats)._asdict())
        for name, wanted in results[1].items():
            assert_near(results[0][name], wanted, 2e-5, name, floor=1e-8)


@given(
    st.sampled_from([5, 1024, 2100]),
    st.sampled_from([1, 2, 100, 10**7]),
    st.sampled_from([(0.5, 0.999), (0, 0.99), (0.9, 0)]),
    st.sampled_from([None, 1e-3]),
    st.sampled_from([None, 0.05, 3.0]),
    st.booleans(),
)
def test_adam(count, step, betas, clip, ema, rounds):
    source = seeded(count + step)
    weights, gradients, mean, root, average = torch.randn(5, count, generator=source) * 1e-3
    half = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter rounds to bf16 wrongly
    rounded, average = torch.zeros(count * rounds, dtype=half), average[: count // 2] * 0 if ema else average[:0]
    before = [weights, gradients, mean, root**2, rounded, average]
    got, wanted = [t.to(DEVICE, copy=True) for t in before], [t.double() for t in before]
    spec = AdamSpec(1e-3, betas, clip, ema)
    load_kernel("adam")(spec, AdamBuffers(*got), done := torch.tensor(step - 1, device=DEVICE))
    TWINS.adam(spec, AdamBuffers(*wanted), torch.tensor(step - 1))
    assert done == step

    for index, name in ((0, "weights"), (1, "gradients"), (2, "mean"), (3, "square"), (5, "average")):
        if len(before[index]):
            rounding = 2.0**-23 * before[index].abs().max()
            assert_near(got[index].cpu().double() - before[index], wanted[index] - before[index], 1e-5, name, rounding)
    assert torch.equal(got[4], got[0][: len(rounded)].to(half))


def test_the_check_fails_on_a_planted_wrong_value(monkeypatch):
    scalars = log_loss_module._scalars
    monkeypatch.setattr(
        log_loss_module, "_scalars", lambda logits, real, epsilon: scalars(logits, real, epsilon * 1.01)
    )
    with pytest.raises(AssertionError, match="error"):
        check_log_loss(load_kernel("log_loss"), torch.linspace(-5, 5, 12, device=DEVICE).view(2, 6), True, 0.01)


@interpreted
def test_the_check_fails_on_a_planted_store_out_of_bounds():
    with pytest.raises(Exception, match="out of bounds"):
        planted.fill[(1,)](torch.zeros(16)[:10], 11, 0)


@interpreted
def test_the_check_fails_on_a_planted_race():
    with pytest.raises(AssertionError, match="written twice"):
        planted.fill[(2,)](torch.zeros(32), 10, 9)
