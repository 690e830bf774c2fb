"""Compiles kernels for GPUs that are not here. Run it as a process of its own, without TRITON_INTERPRET.

    python -m tests.support.compiling GPU[,GPU...] MODULE:FUNCTION...

Each FUNCTION makes real launches, so that what is compiled is what production specialises. It prints a line for each
kernel, and one that starts with FAILED for each FUNCTION that has a fault.
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import gcd
from pathlib import Path
from pkgutil import resolve_name

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from fastgman.kernels.tiles import ConvShape

from .launches import intercepting_launches


@dataclass(frozen=True)
class AbsentGpu:
    """Stands in for Triton's driver."""

    capability: int
    multiprocessors: int
    shared_bytes: int

    @property
    def utils(self):
        return self

    def get_device_properties(self, device):
        assert device == self.get_current_device()
        return {"multiprocessor_count": self.multiprocessors, "max_shared_mem": self.shared_bytes}

    def get_device_capability(self, device):
        return divmod(self.capability, 10)

    def get_current_device(self):
        return self.capability  # Triton keeps compiled kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


GPUS = {
    "consumer": AbsentGpu(80, 82, 99 * 1024),  # An RTX 3090's sizes. It runs code for sm_80, which saves compiling.
    "A100": AbsentGpu(80, 108, 163 * 1024),
    "H100": AbsentGpu(90, 132, 227 * 1024),
}


def resources(compiled):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return {key: int(value) for key, value in re.findall(r"(REG|STACK):(\d+)", usage)}


def configuration(kernel, arguments, options):
    """What shapes a kernel's code, sizes apart: its tile, its epilogue and its types."""

    def kind(arg):
        if isinstance(arg, torch.Tensor):
            return arg.dtype
        if isinstance(arg, ConvShape):  # how many channels one load can take
            return gcd(arg.hi_channels, 8), gcd(arg.lo_channels, 8)
        plain = arg is None or isinstance(arg, bool | str) or hasattr(arg, "objective")
        return arg if plain else type(arg)

    blocks = [arg for name, arg in arguments.items() if name.startswith("BLOCK")]
    return kernel, *blocks, *options.values(), *map(kind, tree_leaves(list(arguments.values())))


def check_wide_layer(name, compiled, arguments):
    """Its operands go straight to shared memory 16 bytes at a time, and Hopper multiplies them with wgmma."""
    shape, dtype = arguments.get("SHAPE"), getattr(tree_leaves(arguments)[0], "dtype", None)
    if not isinstance(shape, ConvShape) or "BLOCK_K" not in arguments or dtype != torch.bfloat16:
        return ""
    if shape.hi_channels % 32 or shape.lo_channels % 64:
        return ""
    m, n, k = (arguments[f"BLOCK_{axis}"] for axis in "MNK")
    ptx, metadata = compiled.asm["ptx"], compiled.metadata
    loaded = 16 * 32 * metadata.num_warps * len(re.findall(r"cp\.async\.cg\.shared\.global.*0x10", ptx))
    needed = 2 * (m + n) * k * metadata.num_stages  # The loads appear once for each stage.
    assert loaded >= needed, f"{name} with {m}×{n}×{k} lacks 16-byte loads"
    assert metadata.target.arch < 90 or "wgmma.mma_async" in ptx, f"{name} with {m}×{n}×{k} lacks wgmma"
    return " wide"


def check_launch(gpu, shared_needs, launch, kernel, grid, args, kwargs):
    """`shared_needs` has the shared memory of each configuration that has been compiled."""
    options = {name: value for name, value in kwargs.items() if name not in kernel.arg_names}
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    arguments = {name: given[name] for name in kernel.arg_names}
    name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
    key = gpu.capability, *configuration(kernel, arguments, options)
    if gpu.capability < 90 and arguments.get("BLOCK_M", 0) * arguments.get("BLOCK_N", 0) < 128 * 128:
        # Small tiles have room to spare, so on the older GPUs one of each kernel and type stands for all.
        key = gpu.capability, kernel, getattr(tree_leaves(arguments)[0], "dtype", None)
    assert all(size < 2**16 for size in grid[1:]), f"{name} has too large a grid"
    if key not in shared_needs:
        compiled = kernel.run(**arguments, grid=grid, warmup=True, **options)
        shared_needs[key], used = compiled.metadata.shared, resources(compiled)
        blocks = [arg for name, arg in arguments.items() if name.startswith("BLOCK")]
        print(f"sm_{gpu.capability} {name}{check_wide_layer(name, compiled, arguments)} {blocks} {used}", flush=True)
        first = re.search(r"griddepcontrol\.wait|(ld|st|atom)\.global|cp\.async", compiled.asm["ptx"])
        waits = first and first[0] == "griddepcontrol.wait"  # before it touches any memory
        assert waits or not compiled.metadata.launch_pdl, f"{name} does not wait for the previous kernel"
        assert used["STACK"] == 0, f"{name} with {blocks} spills registers"
    assert shared_needs[key] <= gpu.shared_bytes, f"{name} needs too much shared memory"


def main(gpus, *launchers):
    shared_needs, failed = {}, False
    for gpu, launcher in product(gpus.split(","), launchers):
        triton.runtime.driver.set_active(GPUS[gpu])
        try:
            with intercepting_launches(partial(check_launch, GPUS[gpu], shared_needs)):
                resolve_name(launcher)()
        except (AssertionError, triton.CompilationError) as fault:
            print(f"FAILED {launcher} on {gpu}: {' '.join(str(fault).split())}", flush=True)
            failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
