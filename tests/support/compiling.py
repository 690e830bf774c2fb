"""Compiles kernels for cards that are not here. Run it as a process of its own, without TRITON_INTERPRET.

    python -m tests.support.compiling MODULE:FUNCTION CAPABILITY...

FUNCTION makes the real launches, on CPU tensors, so that what is compiled is what production specialises.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pkgutil import resolve_name

import triton
from triton.backends.compiler import GPUTarget

from .launches import intercepting_launches

SHARED_BYTES = 99 * 1024  # what a block may have on consumer cards


class AbsentCard:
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


def main(launcher, *capabilities):
    seen = set()

    def compile_only(launch, kernel, grid, args, kwargs):
        compiled = kernel.run(*args, grid=grid, warmup=True, **kwargs)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            name, used = f"{kernel.fn.__module__}.{kernel.fn.__name__}", resources(compiled)
            print(f"sm_{compiled.metadata.target.arch} {name} {used}")
            assert used["STACK"] == 0, f"{name} spills registers"
            assert compiled.metadata.shared <= SHARED_BYTES, f"{name} needs too much shared memory"

    for capability in capabilities:
        triton.runtime.driver.set_active(AbsentCard(int(capability)))
        with intercepting_launches(compile_only):
            resolve_name(launcher)()


if __name__ == "__main__":
    main(*sys.argv[1:])
