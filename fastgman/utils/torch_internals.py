"""Every private torch API that fastgman uses, so that a new release of torch has one file to break."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import distributed
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only", "without_dispatch_modes"]

fused_adam_ = torch._fused_adam_
foreach_copy_ = torch._foreach_copy_
foreach_add_ = torch._foreach_add_
# By backend and op. torch.backends.mkldnn.fp32_precision sets every backend's flag, so it cannot put back its own.
fp32_precision = torch._C._get_fp32_precision_getter
set_fp32_precision = torch._C._set_fp32_precision_setter


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def abort_process_group() -> None:
    distributed.distributed_c10d._abort_process_group()


def backward_keeps_graph() -> bool:
    """Inside a backward pass: whether it was asked to retain the graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_transformed() -> bool:
    """Whether the caller is under a torch.func transform or in forward mode."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


class PlainDispatchMode(TorchDispatchMode):
    """A dispatch mode that is never active in compiled code, and so need not spend seconds on importing Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors in nested tuples, lists and dicts, depth first."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def tensors_written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The arguments that an ATen operator changes in place. Batch norm's schema leaves out its statistics."""
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | dict(kwargs)
    written = [each.name for each in parameters if each.alias_info and each.alias_info.is_write]
    return tensors_in([given.get(name) for name in (*written, "running_mean", "running_var")])
