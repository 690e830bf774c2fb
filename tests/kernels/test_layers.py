"""The kernels of both networks against their twins, on the very calls that steps make."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from bench.workloads import WORKLOADS
from fastgman.engine.dispatch.availability import load_kernel
from fastgman.engine.dispatch.plan import OPS
from fastgman.engine.dispatch.trials import Trial
from fastgman.engine.step import Engine
from fastgman.kernels.tiles import Tile
from fastgman.models.state import initial_state
from fastgman.ops import NoKernelError, Ops
from fastgman.ops.activations import Activation
from fastgman.ops.batch_norm import Norm
from fastgman.utils.devices import deterministic_mode
from tests.support.backends import feed_of, uncaptured
from tests.support.common import DEVICE, small_spec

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


def test_a_map_too_large_for_32_bit_offsets_is_left_to_the_twin():
    x, y, weight = (
        torch.empty(shape, device="meta")
        for shape in ((1, 2, 256, 256, 512, 16), (1, 2, 128, 128, 512, 16), (1, 16, 4, 4, 16))
    )
    with pytest.raises(NoKernelError, match="fewer than"):
        load_kernel("conv")(x, weight, y)
