"""Where, and in which arithmetic, a run computes."""

import platform
import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache

import numpy as np
import torch

from ..errors import SettingError
from .precision import exact_arithmetic
from .torch_internals import cpu_has_bf16

CPU = torch.device("cpu")


def present_devices() -> list[str]:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]


def choose_device(device: str | torch.device | None) -> torch.device:
    """The given device, checked; by default CUDA when present."""
    present = present_devices()
    name = ("cuda" if "cuda" in present else "cpu") if device is None else str(device)
    if name not in present:
        raise SettingError(f"device must be one of {', '.join(map(repr, present))} on this machine; got {name!r}")
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device(name)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bf16 itself. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return cpu_has_bf16()


def end_of_queue(device: torch.device) -> torch.cuda.Event | None:
    """An event behind the work that has been launched so far. A CPU has no queue."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def side_stream(device: torch.device) -> AbstractContextManager[None]:
    """Work in this block does not queue behind the current stream's, so it must not depend on that."""
    return torch.cuda.stream(_side_stream(device)) if device.type == "cuda" else nullcontext()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One is enough, and each stream keeps a pool of memory."""
    return torch.cuda.Stream(device)


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed the global generators of torch, Python and NumPy, unless the seed is None. Their state is put back after.

    Users' modules run inside this, so it also has compiled code run as it was written.
    """
    gpus = [device.index or 0] if device.type == "cuda" else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus), _uncompiled():
            if seed is not None:
                for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                    generator.manual_seed(seed)
                random.seed(seed)
                np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled code draws other numbers, may round otherwise after its first calls, and has no second derivative."""
    # Until Dynamo is imported, which takes a second, torch.compile has not been used.
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with eager, torch.jit.optimized_execution(False):
        yield


@contextmanager
def deterministic_mode(device: torch.device, user_code: bool = True) -> Iterator[None]:
    """Compute the same way whatever modes the caller has set, and put those back afterwards.

    Where no code of the user's runs in the block, `user_code=False` lets cuDNN's flags keep their default state.
    """
    with ExitStack() as stack:
        exact_arithmetic(stack, device.type == "cuda", user_code)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield
