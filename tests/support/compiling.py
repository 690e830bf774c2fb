"""Compiles kernels for cards that are not here. Run it as a process of its own, without TRITON_INTERPRET.

    python -m tests.support.compiling MODULE:FUNCTION CAPABILITY...

FUNCTION makes the real launches, on CPU tensors, so that what is compiled is what production specialises.
"""

import re
import subprocess
import sys
import tempfile
from math import gcd
from pathlib import Path
from pkgutil import resolve_name

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from .launches import intercepting_launches

SHARED_BYTES = 99 * 1024  # what a block may have on consumer cards


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps compiled kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def resources(compiled):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return {key: int(value) for key, value in re.findall(r"(REG|STACK):(\d+)", usage)}


def configuration(kernel, args):
    """What shapes a kernel's code, sizes apart: its tile, its epilogue and its types."""

    def kind(arg):
        if isinstance(arg, torch.Tensor):
            return arg.dtype
        if hasattr(arg, "hi_res"):  # how many channels one load can take
            return gcd(arg.hi_res, 8), gcd(arg.lo_res, 8)
        plain = arg is None or isinstance(arg, bool | str) or hasattr(arg, "depth") or hasattr(arg, "objective")
        return arg if plain else type(arg)

    blocks = [
        arg for name, arg in zip(kernel.arg_names, args, strict=True) if name.startswith(("BLOCK", "ROWS", "COLUMNS"))
    ]
    return kernel, *blocks, *map(kind, tree_leaves(args))


def check_wide_layer(name, compiled, args):
    """Its operands go straight to shared memory 16 bytes at a time, and Hopper multiplies them with wgmma."""
    shape, tile = (next((arg for arg in args if hasattr(arg, field)), None) for field in ("hi_res", "depth"))
    if shape and tree_leaves(args)[0].dtype == torch.bfloat16 and shape.hi_res % 32 == 0 and shape.lo_res % 64 == 0:
        ptx = compiled.asm["ptx"]
        loaded = 16 * 32 * compiled.metadata.num_warps * len(re.findall(r"cp\.async\.cg\.shared\.global.*0x10", ptx))
        needed = (
            2 * (tile.rows + tile.columns) * tile.depth * compiled.metadata.num_stages
        )  # the loop is unrolled for each
        assert loaded >= needed, f"{name} with {tile} lacks 16-byte loads"
        assert compiled.metadata.target.arch < 90 or "wgmma.mma_async" in ptx, f"{name} with {tile} lacks wgmma"
        return " wide"
    return ""


def main(launcher, *capabilities):
    def compile_only(launch, kernel, grid, args, kwargs):
        options = {name: value for name, value in kwargs.items() if name not in kernel.arg_names}
        args = [*args, *(kwargs[name] for name in kernel.arg_names[len(args) :])]
        if (key := configuration(kernel, args)) in seen:
            return
        seen.add(key)
        compiled = kernel.run(*args, grid=grid, warmup=True, **options)
        name, used = f"{kernel.fn.__module__}.{kernel.fn.__name__}", resources(compiled)
        print(f"sm_{compiled.metadata.target.arch} {name}{check_wide_layer(name, compiled, args)} {used}", flush=True)
        waits = "griddepcontrol.wait" in compiled.asm["ptx"]
        assert waits or not compiled.metadata.launch_pdl, f"{name} does not wait for the previous kernel"
        assert used["STACK"] == 0, f"{name} spills registers"
        assert compiled.metadata.shared <= SHARED_BYTES, f"{name} needs too much shared memory"

    for capability in capabilities:
        seen = set()
        triton.runtime.driver.set_active(AbsentGpu(int(capability)))
        with intercepting_launches(compile_only):
            resolve_name(launcher)()


if __name__ == "__main__":
    main(*sys.argv[1:])
