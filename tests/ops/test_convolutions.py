"""The convolutions in the dtypes that runs use, against torch's 2-D layers in float64.

They are linear, so unlike a whole step, in which rounding can flip a ReLU, they must agree to the dtype's precision.
"""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastgman.ops import Ops
from fastgman.ops.layout import as_images, as_map
from fastgman.utils.devices import deterministic_mode
from tests.support.common import DEVICE, assert_near, seeded


@settings(max_examples=60)
@given(
    st.sampled_from([1, 3]),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 7, 9, 20]),
    st.sampled_from([(1, 32), (3, 5), (4, 16), (5, 10), (16, 24), (32, 64)]),
    st.sampled_from([4, 8]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_the_convolution_and_its_gradients(groups, blocks, batch, channels, side, dtype):
    source, (inputs, outputs), ops = seeded(), channels, Ops()

    def random(*shape):
        return torch.randn(shape, generator=source).to(DEVICE, dtype)

    hi_res, lo_res = (
        random(groups, blocks, 2 * side, 2 * side, batch, inputs),
        random(groups, blocks, side, side, batch, outputs),
    )
    weight, bias, scale = random(groups, outputs, 4, 4, inputs), random(groups, outputs), random(groups, blocks, batch)
    got = [torch.full_like(t, torch.nan) for t in (lo_res, hi_res, weight.float(), bias.float())]
    with deterministic_mode(DEVICE):
        ops.conv(hi_res, weight, got[0], bias)
        ops.conv_transpose(lo_res, weight, got[1])
        ops.weight_gradient(hi_res, lo_res, got[2], scale, scale, got[3])

    x, w, b = (t.cpu().double().requires_grad_() for t in (hi_res, weight, bias))
    each = [torch.conv2d(as_images(x[g]).flatten(0, 1), w[g].movedim(-1, 1), b[g], 2, 1) for g in range(groups)]
    y, delta = as_map(torch.stack(each).unflatten(1, (blocks, batch))), lo_res.cpu().double()
    scaled = delta * scale.cpu()[:, :, None, None, :, None]
    wanted = y, *torch.autograd.grad(y, x, delta, retain_graph=True), *torch.autograd.grad(y, (w, b), scaled)
    for name, ours, theirs in zip(("output", "transpose", "weight", "bias"), got, wanted, strict=True):
        assert_near(ours, theirs, 1e-2 if dtype == torch.bfloat16 else 1e-5, name)
