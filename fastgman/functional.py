"""The method's two hot ops, for use in any model. CUDA tensors go to Triton kernels, and all others to plain torch."""

import torch
from torch import Tensor

from .config.rules import FLAG, REAL_NUMBER, one_of
from .config.settings import EPSILON
from .engine.dispatch.availability import why_no_kernels
from .errors import SettingError
from .method import aggregates, formulas
from .utils.torch_internals import is_transformed

__all__ = ["soft_mean", "squashed_log_loss"]

_KIND = one_of(*aggregates.MEANS)
_LONGEST_KERNEL_ROW = 4096  # the soft mean's kernel holds a row in registers


def squashed_log_loss(logits: Tensor, real: bool, epsilon: float = 0.01) -> Tensor:
    """-mean log D if `real`, else -mean log(1 - D), where D = ε + (1 - 2ε)·σ(logit).

    Maps logits [N, B] to losses [N], or any [..., B] to [...], in at least float32. It is differentiable, and finite
    for every finite logit.
    """
    _check_rows("logits", logits)
    real, epsilon = FLAG.check("real", real), EPSILON.check("epsilon", epsilon)
    if not _suits_kernels(logits):
        return formulas.log_loss(logits, real, epsilon)
    from .kernels.log_loss import log_loss

    return log_loss(logits.reshape(-1, logits.shape[-1]), real, epsilon).view(logits.shape[:-1])


def soft_mean(values: Tensor, lam: Tensor | float, kind: str = "arithmetic") -> Tensor:
    """The "arithmetic", "geometric" or "harmonic" mean under the weights softmax(λ·values).

    Maps values [N] to a scalar, or any [..., N] to [...], in at least float32. λ = 0 gives the plain mean, a large λ
    the maximum, and one far below 0 the minimum. It is differentiable in `values` and in `lam`, which is one number.
    A geometric or harmonic mean of values of both signs is NaN.
    """
    _check_rows("values", values)
    _KIND.check("kind", kind)
    dtype = torch.promote_types(values.dtype, torch.float32)
    if not isinstance(lam, Tensor):
        lam = values.new_full((), REAL_NUMBER.check("lam", lam), dtype=dtype)
    elif lam.numel() != 1:
        raise SettingError(f"lam must be one number; got a tensor of shape {tuple(lam.shape)}")
    lam = lam.reshape(()).to(values.device, dtype)
    if not _suits_kernels(values) or values.shape[-1] > _LONGEST_KERNEL_ROW:
        return aggregates.soft_mean(formulas.widen(values), lam, kind)
    from .kernels.soft_mean import soft_mean

    return soft_mean(values, lam, kind)


def _suits_kernels(tensor: Tensor) -> bool:
    if is_transformed():  # the kernels have a backward pass, and no rules for torch.func or for forward mode
        return False
    return tensor.is_cuda and tensor.dtype != torch.float64 and _has_kernels(tensor.device.index)


@torch.compiler.assume_constant_result
def _has_kernels(gpu: int) -> bool:
    return why_no_kernels(torch.device("cuda", gpu)) is None


def _check_rows(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise SettingError(f"{name} must be a tensor; got {type(tensor).__name__}")
    if not tensor.is_floating_point() or tensor.dim() == 0 or tensor.numel() == 0:
        got = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        raise SettingError(f"{name} must be a non-empty floating-point tensor with at least one axis; got {got}")
