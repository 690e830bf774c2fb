"""The generator as a file that runs without fastgman."""

from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from ..errors import SettingError
from ..utils.files import replacing


def export_generator(generator: nn.Module, latent_dim: int, path: Path) -> None:
    """A torch.export program for .pt2, and ONNX for .onnx. Either takes any number of latents."""
    suffix = path.suffix.lower()
    if suffix not in (".pt2", ".onnx"):
        raise SettingError(f"an export must be a .pt2 or .onnx file; got {str(path)!r}")
    if suffix == ".onnx" and not (find_spec("onnx") and find_spec("onnxscript")):
        raise SettingError("ONNX needs onnx and onnxscript; install fastgman's extra 'onnx'")
    example, any_batch = (torch.zeros(2, latent_dim),), ({0: torch.export.Dim("batch")},)
    generator.requires_grad_(False)
    with replacing(path) as file:
        if suffix == ".pt2":
            torch.export.save(torch.export.export(generator, example, dynamic_shapes=any_batch), file)
        else:
            program = torch.onnx.export(
                generator, example, input_names=["latents"], output_names=["samples"],
                dynamic_shapes=any_batch, dynamo=True, verbose=False,
            )  # fmt: skip
            assert program is not None
            file.write(program.model_proto.SerializeToString())
