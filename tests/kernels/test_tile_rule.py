"""The rule that picks tiles, and the script that fits it."""

import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import fit_tiles
from fastgman.engine.dispatch.availability import kernel_module
from fastgman.kernels import tile_rule
from fastgman.kernels.tile_rule import H100, NANOSECONDS, Gpu, Work, gpu_of, ranked_tiles, tiles_to_time, work_of
from fastgman.kernels.tiles import ConvShape, Product

CONSUMER = Gpu(multiprocessors=82, shared_bytes=99 * 1024, capability=86)


def product_of(kind, blocks, height, width, batch, hi_res, lo_res, groups, float32=False, scaled=False):
    shape = ConvShape(blocks, height, width, batch, blocks * height * width * batch, hi_res, lo_res)
    return Product(kind, shape, groups, float32, scaled, bias=scaled)


@given(
    st.sampled_from(["conv", "transpose", "wgrad"]),
    st.tuples(st.integers(1, 3), st.integers(2, 256), st.integers(2, 256), st.integers(1, 200)),
    st.tuples(*[st.sampled_from([1, 3, 4, 16, 25, 32, 64, 96, 512, 2048])] * 2),
    st.sampled_from([1, 5, 64]),
    st.booleans(),
    st.sampled_from([H100, CONSUMER]),
)
def test_every_product_gets_tiles_that_fit_the_gpu_and_cover_it(kind, sizes, channels, groups, float32, gpu):
    product = product_of(kind, *sizes, *channels, groups, float32, scaled=kind == "wgrad" and groups > 1)
    tiles = ranked_tiles(product, gpu)
    assert tiles
    for tile in tiles:
        (_, splits, _), steps = product.schedule(tile)
        splits, k = splits if kind == "wgrad" else 1, product.sizes(tile.all_phases)[2]
        assert (splits - 1) * steps * tile.block_k < k <= splits * steps * tile.block_k
        assert tile.num_stages * (tile.block_m + tile.block_n) * tile.block_k * (2 + 2 * float32) < gpu.shared_bytes


def test_the_rule_uses_the_shared_memory_and_the_multiprocessors_that_a_gpu_has():
    product = product_of("wgrad", 2, 16, 16, 64, 64, 128, groups=5, scaled=True)
    on_h100, on_fewer, on_consumer = (
        ranked_tiles(product, gpu)[0] for gpu in (H100, H100._replace(multiprocessors=108), CONSUMER)
    )
    assert on_h100[:2] == (128, 256)
    assert on_consumer.block_m * on_consumer.block_n < 128 * 256
    assert product.schedule(on_fewer) != product.schedule(on_h100)


@pytest.fixture(scope="module")
def calls():
    return fit_tiles.calls_of_a_step(fit_tiles.FITTED["default"])


def test_tuning_starts_from_the_rules_choice_and_tries_more(calls):
    for name, args in calls.values():
        module = kernel_module(name)
        tiles, ranked = module.candidates(*args), ranked_tiles(module.product_of(*args), gpu_of(args[0]))
        assert tiles[0] == ranked[0]
        assert set(tiles) - set(ranked)


def test_the_plan_times_the_tiles_that_the_model_cannot_tell_apart():
    def rivals(*sizes):
        with mock.patch.object(tile_rule, "gpu_of", return_value=H100):
            return [tile[:2] for tile in tiles_to_time(lambda _: product_of("conv", *sizes), None)]

    # On an H200 the third of these ranks took 16% less time than the first. In the next case the second took 42% more.
    assert (128, 128) in rivals(2, 4, 4, 64, 256, 512, 5)
    assert rivals(2, 8, 8, 100, 32, 64, 5) == []
    assert (256, 32) in rivals(5, 16, 16, 100, 1, 32, 1)


def test_the_fit_finds_the_weights_that_made_the_timings(calls):
    true, timings = Work(0.03, 5.0, 0.002, 0.1, 0.4, 0.001, 20.0), {}
    for offset, (key, (name, args)) in enumerate(calls.items()):
        product = kernel_module(name).product_of(*args)
        times = {tile: work_of(product, tile, H100) for tile in ranked_tiles(product, H100)}
        times = {tile: sum(a * b for a, b in zip(work, true, strict=True)) / 1000 for tile, work in times.items()}
        timings[key] = [fit_tiles.row_of(tile, 1 + offset + us) for tile, us in times.items()]
    timed = list(fit_tiles.read_calls(fit_tiles.FITTED["default"], json.loads(json.dumps(timings))).values())
    assert fit_tiles.fit(timed, H100) == true
    assert fit_tiles.score(timed, H100, true) == (pytest.approx(0), 0)
    assert fit_tiles.score(timed, H100, NANOSECONDS).excess > 0

    call = max(timed, key=lambda call: len(call.times))
    del call.times[ranked_tiles(call.product, H100, true)[0]]
    assert fit_tiles.score([call], H100, true) == (max(call.times.values()) / call.best - 1, 1)
