"""The least time that a step could take here: its arithmetic and its bytes, at the best rates that torch reaches."""

from collections import Counter
from dataclasses import fields
from functools import cache, partial

import torch
from torch import Tensor

from fastgman.data.feeds import Resident
from fastgman.engine.step import Engine
from fastgman.models.spec import RunSpec
from fastgman.models.state import initial_state
from fastgman.ops import Ops
from fastgman.utils.devices import deterministic_mode
from fastgman.utils.torch_internals import tensors_in

from .timing import seconds_of
from .workloads import images_for


def _convolution(lo_res: Tensor, weight: Tensor) -> float:
    taps = (4 - 2 / lo_res.shape[2]) * (4 - 2 / lo_res.shape[3])  # those on padding need no arithmetic
    return 2 * lo_res.numel() * taps * weight.shape[-1]


_OPERATIONS = {
    "conv": lambda hi_res, weight, out, *_: _convolution(out, weight),
    "conv_norm_backward": lambda hi_res, weight, norm, _: _convolution(norm.x, weight),
    "weight_gradient": lambda hi_res, lo_res, out, *_: _convolution(lo_res, out),
    "project_norm": lambda latents, weight, _: 2 * len(latents) * weight.numel(),
    "project_gradient": lambda delta, latents, out: 2 * len(latents) * out.numel(),
    **dict.fromkeys(("conv_transpose", "transpose_norm", "transpose_tanh"), lambda x, w, *_: _convolution(x, w)),
}


def work_of(workload: RunSpec, dtype: torch.dtype) -> Counter[str]:
    """The "operations" of the matrix products, and the "bytes" if each op touches each of its arguments once."""
    work: Counter[str] = Counter()

    def counted(name: str, *args: object) -> object:
        result = getattr(Ops(), name)(*args)
        touched = tensors_in((result, result) if name == "gather" else (args, result))
        work["bytes"] += sum(tensor.nbytes for tensor in touched)
        work["operations"] += round(_OPERATIONS[name](*args)) if name in _OPERATIONS else 0
        return result

    ops = Ops(**{field.name: partial(counted, field.name) for field in fields(Ops)})
    feed = Resident(images_for(workload, 1).to("meta"), workload.config, ops)
    Engine(workload, feed, initial_state(workload), dtype, ops).step()
    return work


@cache
def _rates(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """A second's operations in a large matrix product, and its bytes in a copy that the caches cannot hold."""
    side = 8192 if device.type == "cuda" else 2048
    matrix, memory = torch.randn(side, side, device=device, dtype=dtype), torch.zeros(2, 2**26, device=device)
    with deterministic_mode(device):
        product, copy = (
            min(seconds_of(call, 0.1) for _ in range(5))
            for call in (lambda: matrix @ matrix, lambda: memory[0].copy_(memory[1]))
        )
    return {"operations": 2 * side**3 / product, "bytes": memory.nbytes / copy}


def floor_of(workload: RunSpec, device: torch.device) -> dict[str, float]:
    dtype = workload.compute_dtype(device)
    work, rates = work_of(workload, dtype), _rates(device, dtype)
    return dict(work) | {f"{name}_ms": round(1e3 * work[name] / rate, 4) for name, rate in rates.items()}
