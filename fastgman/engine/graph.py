"""Running a step as one CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial

import torch
from torch import Tensor

from ..utils.devices import seeded
from ..utils.torch_internals import clear_cublas_workspaces

Step = Callable[[], None]
Replay = Callable[[], None]
Capturer = Callable[[Step, "Snapshot"], Replay]  # it may run the step at will, and the snapshot is of the state before

_MODE = "thread_local"  # lets other threads, such as a DataLoader's pinning thread, go on using CUDA


class CaptureError(RuntimeError):
    """The step runs, but cannot be a graph."""


def can_capture(device: torch.device) -> bool:
    """Whether the device has graphs."""
    return device.type == "cuda"


def is_capturing(device: torch.device) -> bool:
    """Whether the caller's work is going into a graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def capture(step: Step) -> Replay:
    """Record a step as a CUDA graph. The warm-up really runs it, so the caller must put back what it changes."""
    graph = torch.cuda.CUDAGraph()
    gpu = torch.cuda.current_device()
    stream = _side_stream(gpu)
    with on_capture_stream(torch.device("cuda", gpu)), ExitStack() as undo:
        step()  # builds and checks the kernels, and cuDNN's plans
        if gc.isenabled():
            gc.disable()  # collecting an old graph during a capture breaks the capture
            undo.callback(gc.enable)
        try:
            _without_waiting(step)
            # cuBLAS then takes its workspace from this graph's pool. A shared one is freed when any graph is dropped.
            clear_cublas_workspaces()
            undo.callback(clear_cublas_workspaces)
            with torch.cuda.graph(graph, stream=stream, capture_error_mode=_MODE):
                step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            _mend_generator(stream)
            raise CaptureError(f"its capture failed: {str(error).strip().splitlines()[0]}") from error
    return graph.replay


@contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """Every run of a step before its capture belongs here, in order with the caller's stream.

    Autograd ties a weight that a module keeps, as spectral norm does, to the first stream that it meets. If that were
    the default stream, no capture could follow.
    """
    with ExitStack() as undo:
        if device.type == "cuda":
            stream, caller = _side_stream(torch.cuda.current_device()), torch.cuda.current_stream()
            stream.wait_stream(caller)
            undo.callback(caller.wait_stream, stream)
            undo.enter_context(torch.cuda.stream(stream))
        yield


@cache
def _side_stream(gpu: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)


def _mend_generator(stream: torch.cuda.Stream) -> None:
    """After a capture that could not end, CUDA's generator refuses to draw until another has ended."""
    with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode=_MODE):
        torch.zeros(1, device=stream.device)


def _without_waiting(step: Step) -> None:
    """Raise if the step waits for the device. Finding that out in a capture could leave CUDA's generator broken."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)


class Snapshot:
    """The values that some tensors have now."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self._values = [tensor.detach().clone() for tensor in tensors]

    def restore(self) -> None:
        """Put the values back, in place."""
        for tensor, values in zip(self.tensors, self._values, strict=True):
            tensor.detach().copy_(values)

    def is_current(self) -> bool:
        """Whether the tensors hold the same bits, NaNs included. It waits for the device."""
        return all(map(torch.equal, map(_bytes_of, self.tensors), map(_bytes_of, self._values)))


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1, 1).view(torch.uint8)


class Graphs:
    """Runs a step whose inputs are optional: on CUDA as one graph for each choice of inputs, elsewhere directly."""

    def __init__(
        self,
        device: torch.device,
        carried: list[Tensor],
        unsupported_reason: Callable[[], str | None],
        capturer: Capturer | None = None,
    ) -> None:
        """`carried` is every tensor that one step hands to the next. The callable says why a capture would be wrong."""
        self._device, self._carried, self._captures = device, carried, can_capture(device)
        self._capturer = capturer or (lambda step, _: capture(step))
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
        before = Snapshot(self._carried)
        try:
            with seeded(None, self._device):
                return self._capturer(partial(step, *buffers), before), buffers
        finally:
            before.restore()

    def _give_up(self, reason: str) -> None:
        self._captures = False
        warnings.warn(f"the step runs without a CUDA graph, which is slower: {reason}", RuntimeWarning, stacklevel=2)
