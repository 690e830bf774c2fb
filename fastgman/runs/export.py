"""The generator as a file that runs without fastgman."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from importlib.util import find_spec
from io import BytesIO, StringIO
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from ..engine.custom.anchors import restoring
from ..errors import RunError, SettingError
from ..models.conditioning import network_inputs
from ..models.networks import copy_of
from ..models.spec import RunSpec
from ..utils.devices import CPU, deterministic_mode, seeded
from ..utils.files import Output
from .inputs import Request
from .onnx_groups import with_fixed_groups

_TRACED_BATCH, _CHECKED_BATCHES = 2, (1, 5)
_TOLERANCE = 1e-3
_REMEDY = (
    "An export must take any number of latents, even one. Its forward pass must read that number as z.shape[0], give "
    "squeeze() its axes, draw any noise with torch, and not branch on a tensor's values or size. Give the mended "
    "generator to fastgman.load"
)
_SCRIPT_REMEDY = "torch cannot export TorchScript; give fastgman.load the module that was scripted or traced"


def export_output(path: str | PathLike[str], overwrite: bool) -> Output:
    """Check the file that an export is to become."""
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix not in (".pt2", ".onnx"):
        raise SettingError(f"an export must be a .pt2 or .onnx file; got {str(path)!r}")
    if suffix == ".onnx" and not (find_spec("onnx") and find_spec("onnxscript")):
        raise SettingError("ONNX needs onnx and onnxscript; install fastgman's extra 'onnx'")
    return Output(path, "export", overwrite)


def export_generator(generator: nn.Module, spec: RunSpec, output: Output) -> None:
    """A torch.export program for .pt2, and ONNX for .onnx. Either takes any number of latents."""
    for weight in generator.parameters():  # TorchScript lacks the module's own method
        weight.requires_grad_(False)
    with deterministic_mode(CPU), seeded(0, CPU), CPU, _quiet():
        program = _traced(generator, spec)
        # It is put together in memory, because torch's writer ends the process when the disk refuses a write.
        contents = _as_onnx(program, spec) if output.path.suffix.lower() == ".onnx" else _as_pt2(program)
    output.write(contents)


def _traced(generator: nn.Module, spec: RunSpec) -> ExportedProgram:
    """The usual tracer turns `len(z)` into a constant. The strict one does not, but follows less of Python."""
    example, failures = _example(spec, _TRACED_BATCH), []
    any_batch, axes = torch.export.ShapesCollection(), {0: torch.export.Dim("batch")}
    for tensor in example:
        any_batch[tensor] = axes
    for strict in (False, True):
        try:
            # A tracer may leave its own tensors on the module, so each gets a copy.
            copy = copy_of(generator)
            with nullcontext() if strict else _TracedData():
                program = torch.export.export(copy, example, dynamic_shapes=any_batch, strict=strict)
            for batch in _CHECKED_BATCHES:
                _check(program.module(), generator, spec, batch)
            return program
        except Exception as error:  # tracers and users' modules raise errors of many types
            failures.append(error)
    scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in generator.modules())
    problem = _SCRIPT_REMEDY if scripted else f"{_first_line(failures[0])}. {_REMEDY}"
    raise RunError(f"the generator cannot be exported: {problem}") from failures[0]


class _TracedData(TorchFunctionMode):
    """A tracer cannot follow `.data`, which hand-written spectral norms use, so this turns it into plain operations."""

    def __init__(self) -> None:
        super().__init__()
        self._assigned: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        data: Any = Tensor.data
        if func == data.__set__:
            self._assigned[args[0]] = args[1]
            return None
        if self._assigned:
            args, kwargs = map_aggregate((args, kwargs), self._current)
        return args[0].detach() if func == data.__get__ else func(*args, **(kwargs or {}))

    def _current(self, value: Any) -> Any:
        return self._assigned.get(value, value) if isinstance(value, Tensor) else value


def _check(program: nn.Module, generator: nn.Module, spec: RunSpec, batch: int) -> None:
    outputs = []
    for module in (program, generator):
        with seeded(0, CPU), restoring(module):
            outputs.append(module(*_example(spec, batch)))
    got, wanted = outputs
    if got.shape != (batch, *spec.shape):
        raise ValueError(f"a batch of {batch} gives shape {list(got.shape)}")
    if not torch.allclose(got, wanted, _TOLERANCE, _TOLERANCE):
        raise ValueError(f"on a batch of {batch}, the traced program differs from the module")


def _as_pt2(program: ExportedProgram) -> bytes:
    file = BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


def _as_onnx(program: ExportedProgram, spec: RunSpec) -> bytes:
    example = _example(spec, _TRACED_BATCH)
    try:
        converted = torch.onnx.export(
            with_fixed_groups(program),
            example,
            input_names=["latents", "labels"][: len(example)],
            output_names=["samples"],
            dynamic_shapes=({0: "batch"},) * len(example),  # it only names the axis
            dynamo=True,
            verbose=False,
        )
        assert converted is not None
        return converted.model_proto.SerializeToString()
    except Exception as error:  # the converter raises errors of many types
        cause = _first_line(error.__cause__ or error)
        raise RunError(f"the generator cannot be written as ONNX: {cause}. Export a .pt2 file instead") from error


def _example(spec: RunSpec, batch: int) -> tuple[Tensor, ...]:
    return network_inputs(*Request(spec, batch, seed=0).take(batch))


def _first_line(error: BaseException) -> str:
    return (str(error).strip().partition("\n")[0].partition("! For more")[0] or type(error).__name__).rstrip(".")


@contextmanager
def _quiet() -> Iterator[None]:
    """Tracers warn, print and log at length. A program is checked anyway, and a failure's error says enough."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stderr(StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
