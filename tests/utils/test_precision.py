"""torch's global flags are put back exactly. Some states cannot be entered twice, so each case has a process."""

import multiprocessing
from contextlib import ExitStack, suppress
from itertools import product

import pytest
import torch
from torch import backends

from fastgman.utils.precision import exact_arithmetic
from fastgman.utils.torch_internals import fp32_precision

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

OPS = ("all", "conv", "rnn", "matmul")
CALLERS = {
    "nothing": lambda: None,
    "all": lambda: setattr(backends, "fp32_precision", "tf32"),
    "cudnn": lambda: setattr(backends.cudnn, "fp32_precision", "tf32"),
    "one op": lambda: setattr(backends.mkldnn.conv, "fp32_precision", "bf16"),
    "older matmul": lambda: torch.set_float32_matmul_precision("medium"),
    "older cublas": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "benchmark": lambda: setattr(backends.cudnn, "benchmark", True),
}


def readings():
    found = [fp32_precision(backend, op) for backend, op in product(("cuda", "mkldnn"), OPS)]
    for older in (lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        with suppress(RuntimeError):
            found.append(older())
    return [*found, backends.cudnn.benchmark, backends.cudnn.deterministic]


def flags_after(caller, backend, user_code=False):
    """What the flags read afterwards, and also which of them still follow their parent."""
    CALLERS[caller]()
    if backend:
        with ExitStack() as undo:
            exact_arithmetic(undo, backend == "cuda", user_code)
            assert {fp32_precision(backend, op) for op in OPS} <= {"ieee", "none"}
            assert not (user_code and backends.cudnn.allow_tf32)
    found = [readings()]
    for backends.fp32_precision in ("ieee", "tf32", "none"):
        found.append(readings())
    return found


def apart(*cases):
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        return pool.starmap(flags_after, cases, chunksize=1)


@pytest.mark.parametrize("caller", CALLERS)
def test_fp32_is_exact_and_the_flags_are_then_as_if_untouched(caller):
    untouched, cpu, gpu = apart((caller, None), (caller, "mkldnn"), (caller, "cuda"))
    assert cpu == gpu == untouched


def test_a_users_module_can_read_the_older_flag_on_a_gpu():
    untouched, used = apart(("nothing", None), ("nothing", "cuda", True))
    assert used[0] == untouched[0]
