"""Running a step as one CUDA graph."""

import gc
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

_WARM_UP_RUNS = 2  # the first builds and checks kernels and cuDNN's plans; the second runs as the capture will

Replay = Callable[[], None]


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(step: Callable[[], None]) -> Replay:
    """Record a step as a CUDA graph. The warm-up really runs it, so the caller must put back what it changes."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_RUNS):
            step()
    torch.cuda.current_stream().wait_stream(stream)

    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # collecting an old graph during a capture breaks the capture
    try:
        # thread_local lets other threads, such as a DataLoader's pinning thread, go on using CUDA.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    finally:
        if collecting:
            gc.enable()
    return graph.replay


class Graphs:
    """Runs a step whose inputs are optional: on CUDA as one graph for each choice of inputs, elsewhere directly."""

    def __init__(self, device: torch.device, carried: list[Tensor]) -> None:
        """`carried` is every tensor that one step hands to the next."""
        self._device, self._carried = device, carried
        self._captured: dict[tuple[bool, ...], tuple[Replay, list[Tensor | None]]] = {}

    def run(self, step: Callable[..., None], *inputs: Tensor | None) -> None:
        if not can_capture(self._device):
            step(*inputs)
            return
        given = tuple(tensor is not None for tensor in inputs)
        if given not in self._captured:
            self._captured[given] = self._capture(step, inputs)
        replay, buffers = self._captured[given]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            if buffer is not None and tensor is not None:
                buffer.copy_(tensor)
        replay()

    def _capture(
        self, step: Callable[..., None], inputs: tuple[Tensor | None, ...]
    ) -> tuple[Replay, list[Tensor | None]]:
        buffers = [None if tensor is None else tensor.to(self._device, torch.float32, copy=True) for tensor in inputs]
        before = [tensor.clone() for tensor in self._carried]
        try:
            return capture(partial(step, *buffers)), buffers
        finally:
            for tensor, saved in zip(self._carried, before, strict=True):
                tensor.copy_(saved)
