"""Running a step as one CUDA graph."""

import gc
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial

import torch
from torch import Tensor

from ..utils.devices import seeded
from ..utils.torch_internals import clear_cublas_workspaces

Replay = Callable[[], None]


class CaptureError(RuntimeError):
    """The step runs, but cannot be a graph."""


def can_capture(device: torch.device) -> bool:
    """Whether the device has graphs."""
    return device.type == "cuda"


def is_capturing(device: torch.device) -> bool:
    """Whether the caller's work is going into a graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def capture(step: Callable[[], None]) -> Replay:
    """Record a step as a CUDA graph. The warm-up really runs it, so the caller must put back what it changes."""
    graph = torch.cuda.CUDAGraph()
    stream = _side_stream(torch.cuda.current_device())
    caller = torch.cuda.current_stream()
    with ExitStack() as undo:
        stream.wait_stream(caller)
        undo.callback(caller.wait_stream, stream)
        undo.enter_context(torch.cuda.stream(stream))
        step()  # builds and checks the kernels, and cuDNN's plans
        if gc.isenabled():
            gc.disable()  # collecting an old graph during a capture breaks the capture
            undo.callback(gc.enable)
        try:
            _without_waiting(step)
            # cuBLAS then takes its workspace from this graph's pool. A shared one is freed when any graph is dropped.
            clear_cublas_workspaces()
            undo.callback(clear_cublas_workspaces)
            # thread_local lets other threads, such as a DataLoader's pinning thread, go on using CUDA.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CaptureError(f"its capture failed: {str(error).strip().splitlines()[0]}") from error
    return graph.replay


@cache
def _side_stream(gpu: int) -> torch.cuda.Stream:
    """One for all captures: autograd ties a weight that a module keeps, as spectral norm does, to its first stream."""
    return torch.cuda.Stream(gpu)


def _without_waiting(step: Callable[[], None]) -> None:
    """Raise if the step waits for the device. Finding that out in a capture could leave CUDA's generator broken."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)


class Graphs:
    """Runs a step whose inputs are optional: on CUDA as one graph for each choice of inputs, elsewhere directly."""

    def __init__(
        self, device: torch.device, carried: list[Tensor], unsupported_reason: Callable[[], str | None]
    ) -> None:
        """`carried` is every tensor that one step hands to the next. The callable says why a capture would be wrong."""
        self._device, self._carried, self._captures = device, carried, can_capture(device)
        self._captured: dict[tuple[bool, ...], tuple[Replay, list[Tensor | None]]] = {}
        if self._captures and (reason := unsupported_reason()):
            self._give_up(reason)

    def run(self, step: Callable[..., None], *inputs: Tensor | None) -> None:
        given = tuple(tensor is not None for tensor in inputs)
        if self._captures and given not in self._captured:
            try:
                self._captured[given] = self._capture(step, inputs)
            except CaptureError as error:
                self._give_up(str(error))
        if not self._captures:
            step(*inputs)
            return
        replay, buffers = self._captured[given]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            if buffer is not None and tensor is not None:
                buffer.copy_(tensor)
        replay()

    def drop(self) -> None:
        """The next step captures again."""
        self._captured.clear()

    def _capture(
        self, step: Callable[..., None], inputs: tuple[Tensor | None, ...]
    ) -> tuple[Replay, list[Tensor | None]]:
        buffers = [None if tensor is None else tensor.clone() for tensor in inputs]
        before = [tensor.clone() for tensor in self._carried]
        try:
            with seeded(None, self._device):
                return capture(partial(step, *buffers)), buffers
        finally:
            for tensor, saved in zip(self._carried, before, strict=True):
                tensor.copy_(saved)

    def _give_up(self, reason: str) -> None:
        self._captures = False
        warnings.warn(f"the step runs without a CUDA graph, which is slower: {reason}", RuntimeWarning, stacklevel=2)
