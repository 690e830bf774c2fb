"""torch's global flags for fp32 arithmetic, set for a while and then put back exactly.

The flags form a tree: one for all, one for each backend, and one for each op. A flag that is "none" reads as its
parent does, and writing that reading back would cut it loose. So the parents are cleared before a child is read.
"""

from contextlib import ExitStack, suppress

import torch
from torch.backends import cudnn

from .torch_internals import fp32_precision, set_fp32_precision

_OPS = ("all", "conv", "rnn", "matmul")


def exact_arithmetic(undo: ExitStack, on_gpu: bool, user_code: bool) -> None:
    """Until `undo` closes, fp32 is neither TF32 nor bf16, and cuDNN picks the same algorithms in every run."""
    backend = "cuda" if on_gpu else "mkldnn"
    if any(fp32_precision(backend, op) not in ("ieee", "none") for op in _OPS):
        for parent in ("generic", "cuda", "mkldnn"):
            _change(undo, parent, "all", "none")
        _change_older_flags(undo, on_gpu and user_code)
        for op in _OPS:
            _change(undo, backend, op, "ieee")
    if on_gpu:
        for name, value in (("deterministic", True), ("benchmark", False)):
            undo.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)


def _change_older_flags(undo: ExitStack, cudnn_too: bool) -> None:
    """Reading one of torch's older flags raises unless it agrees with the tree, and users' modules may read them.

    Writing cuDNN's ends its default state, which nothing can restore, so that is done only for such modules.
    """
    with suppress(RuntimeError):
        if (matmul := torch.get_float32_matmul_precision()) != "highest":
            _keep(undo, "cuda", "matmul")
            _keep(undo, "mkldnn", "matmul")
            undo.callback(torch.set_float32_matmul_precision, matmul)
            torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        if cudnn_too and cudnn.allow_tf32:
            _keep(undo, "cuda", "conv")
            _keep(undo, "cuda", "rnn")
            undo.callback(setattr, cudnn, "allow_tf32", True)
            cudnn.allow_tf32 = False


def _change(undo: ExitStack, backend: str, op: str, value: str) -> None:
    if fp32_precision(backend, op) != value:
        _keep(undo, backend, op)
        set_fp32_precision(backend, op, value)


def _keep(undo: ExitStack, backend: str, op: str) -> None:
    undo.callback(set_fp32_precision, backend, op, fp32_precision(backend, op))
