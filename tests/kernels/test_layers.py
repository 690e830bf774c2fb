"""The kernels of both networks against their twins, on the very calls that steps make."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from bench.workloads import WORKLOADS
from fastgman.engine.dispatch.availability import kernel_module, load_kernel
from fastgman.engine.dispatch.plan import OPS
from fastgman.engine.dispatch.trials import Trial
from fastgman.engine.step import Engine
from fastgman.kernels.tiles import Tile
from fastgman.models.state import initial_state
from fastgman.ops import NoKernelError, Ops
from fastgman.ops.activations import Activation
from fastgman.ops.batch_norm import Norm
from fastgman.utils.devices import deterministic_mode
from tests.support.addresses import only_the_last_program
from tests.support.backends import feed_of, uncaptured
from tests.support.common import DEVICE, assert_near, small_spec

HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter gets bf16 wrong
LAYERS = [name for name in OPS if name not in ("interpolate", "gather", "uniform", "dropout_masks", "loss", "adam")]


def check(name, *args, **options):
    half = any(getattr(leaf, "dtype", None) == HALF for leaf in torch.utils._pytree.tree_leaves(args))
    error = Trial(getattr(Ops(), name), args).error_of(
        partial(load_kernel(name), **options), twice=DEVICE.type == "cuda"
    )
    assert error <= (torch.finfo(HALF).eps if half else 2e-5), name


def check_a_step(spec, dtype):
    seen = set()

    def checked(name, *args):
        seen.add(name)
        check(name, *args)
        getattr(Ops(), name)(*args)

    ops = Ops(**{name: partial(checked, name) for name in LAYERS})
    with deterministic_mode(DEVICE), uncaptured():
        Engine(spec, feed_of(spec, DEVICE), initial_state(spec), dtype, ops).step()
    penalty, conditional = spec.config.penalty, spec.config.conditional
    optional = {"penalty": penalty, "scale_add": penalty in ("r1", "r1+r2")}
    optional |= {"append_labels": conditional, "embedding_gradient": conditional}
    assert seen == {name for name in LAYERS if optional.get(name, True)}


def spec_of(shape, **settings):
    return small_spec(shape, **settings)


@pytest.mark.parametrize(
    ("spec", "dtype"),
    [
        (spec_of((3, 16, 16), discriminators=2, batch_size=1, latent_dim=17, penalty="r1"), torch.float32),
        (spec_of((1, 16, 16), discriminators=2, batch_size=3, width=48, slope=0, split_batch=False), HALF),
        (spec_of((4, 16, 16), discriminators=2, batch_size=1, diverse=True, penalty="gp", dropout=None), HALF),
        (spec_of((1, 16, 16), discriminators=1, batch_size=1, width=144, latent_dim=70), HALF),
    ],
)
def test_each_call_of_a_small_step(spec, dtype):
    check_a_step(spec, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("workload", WORKLOADS)
def test_each_call_of_a_workloads_step(workload):
    spec = WORKLOADS[workload]
    check_a_step(replace(spec, config=replace(spec.config, critic_steps=1)), HALF)


def zeros(*shape, dtype=HALF):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("hi_res", "lo_res", "batch", "tile"),
    [
        (1, 32, 37, Tile(128, 16, 32, all_phases=True, programs=64)),
        (8, 130, 9, Tile(128, 128, 128, all_phases=True, programs=8)),
        (72, 16, 11, Tile(128, 256, 64, programs=1)),
        (20, 24, 5, Tile(64, 64, 64, all_phases=True, programs=12)),
    ],
)
def test_the_tiles_of_large_layers_on_maps_that_are_not_square(hi_res, lo_res, batch, tile):
    x, y, weight = zeros(1, 2, 4, 8, batch, hi_res), zeros(1, 2, 2, 4, batch, lo_res), zeros(1, lo_res, 4, 4, hi_res)
    scale = zeros(1, 2, batch, dtype=torch.float32)
    check("conv", x, weight, y, zeros(1, lo_res), Activation(0.2), tile=tile)
    check("conv_transpose", y, weight, x, Activation(0.2, activations=x.clone()), tile=tile)
    check("weight_gradient", x, y, weight.float(), scale, scale, zeros(1, lo_res).float(), tile=list(tile))


@pytest.mark.parametrize(
    ("hi_res", "lo_res", "has_bias"), [(1, 24, True), (3, 8, False), (12, 8, True), (8, 130, True)]
)
def test_the_other_forms_of_a_scaled_weight_gradient(hi_res, lo_res, has_bias):
    x, y = zeros(2, 2, 4, 6, 7, hi_res), zeros(2, 2, 2, 3, 7, lo_res)
    bias = (zeros(2, 2, 7).float(), zeros(2, lo_res).float()) if has_bias else ()
    args = x, y, zeros(2, lo_res, 4, 4, hi_res).float(), zeros(2, 2, 7).float(), *bias
    tile = kernel_module("weight_gradient").variants(*args)[-1]
    assert tile.prescales if hi_res == 8 else tile.scales_patches
    for programs in (1, 64):
        check("weight_gradient", *args, tile=tile._replace(programs=programs))


@pytest.mark.parametrize(
    ("channels", "lo_res", "size"), [(1, 32, (4, 4)), (3, 24, (5, 3)), (4, 128, (2, 3)), (3, 4, (7, 2))]
)
def test_the_other_form_of_a_transpose_to_an_image(channels, lo_res, size):
    y, weight = zeros(2, 3, *size, 9, lo_res)[:, 1:], zeros(2, lo_res, 4, 4, channels)
    x = zeros(2, 2, 2 * size[0], 2 * size[1], 9, channels)
    calls = {
        "conv_transpose": (y, weight, x),
        "transpose_tanh": (y[:1].contiguous(), weight[:1], zeros(channels).float(), x[:1].float()),
    }
    for name, args in calls.items():
        (tile,) = [tile for tile in kernel_module(name).variants(*args) if tile.strip]
        for strip in (tile.strip, size[0] + 1):
            check(name, *args, tile=tile._replace(strip=strip))
    assert not any(tile.strip for tile in kernel_module("conv_transpose").variants(y, weight, x, Activation(0.2, x)))


@pytest.mark.parametrize(("size", "channels", "length"), [((5, 5), 24, 17), ((6, 12), 3, 5), ((2, 3), 16, 1100)])
def test_a_first_map_of_any_size(size, channels, length):
    x, weight = zeros(1, 2, *size, 35, channels), zeros(*size, channels, length)
    latents = zeros(2 * 35, length).float()
    norm = Norm(*zeros(2, channels).float(), *zeros(2, 2, channels).float(), x, x.clone())
    check("project_norm", latents, weight, norm)
    check("project_gradient", x, latents, weight.float())


def test_a_nan_passes_through_relu_and_batch_norm():
    x, y = zeros(1, 1, 4, 4, 2, 16) + torch.nan, zeros(1, 1, 2, 2, 2, 16)
    load_kernel("conv")(x, zeros(1, 16, 4, 4, 16), y, None, Activation(0.0))
    norm = Norm(*zeros(2, 16).float(), *zeros(2, 2, 16).float(), torch.zeros_like(x), torch.zeros_like(x))
    load_kernel("transpose_norm")(y, zeros(1, 16, 4, 4, 16), norm)
    assert all(tensor.isnan().all() for tensor in (y, norm.activations, norm.running))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="runs single programs in the interpreter")
def test_the_last_programs_on_the_largest_maps_stay_in_bounds_and_are_right():
    """Only the pages that are touched exist. The ends of the maps are compared with the twins on those ends alone."""
    batch, source = 60, torch.Generator().manual_seed(0)
    x, y = (torch.empty(1, 2, side, side, batch, c, dtype=HALF) for side, c in ((512, 32), (256, 128)))
    weight = torch.randn(1, 128, 4, 4, 32, generator=source).to(HALF) / 16
    assert 2**29 < x.numel() == y.numel() < 2**30
    ends = x[:, -1:, -6:, -6:], y[:, -1:, -3:, -3:]
    for name, (given, out), (given_end, out_end) in (("conv", (x, y), ends), ("conv_transpose", (y, x), ends[::-1])):
        given_end.normal_(generator=source)
        wanted = torch.empty(out_end.shape)
        getattr(Ops(), name)(given_end.float(), weight.float(), wanted)
        with only_the_last_program():
            load_kernel(name)(given, weight, out, tile=Tile(64, 128, 64))
        # The transpose's last program makes the even rows and columns.
        last = (..., -1, -1, slice(None), slice(None)) if name == "conv" else (..., -2, -2, slice(None), slice(None))
        assert_near(out_end[last].float(), wanted[last], 1e-3, name)


def test_a_map_too_large_for_32_bit_offsets_is_left_to_the_twin():
    x, y, weight = (
        torch.empty(shape, device="meta")
        for shape in ((1, 2, 256, 256, 512, 16), (1, 2, 128, 128, 512, 16), (1, 16, 4, 4, 16))
    )
    with pytest.raises(NoKernelError, match="fewer than"):
        load_kernel("conv")(x, weight, y)
