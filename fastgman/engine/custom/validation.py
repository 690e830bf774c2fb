"""Rehearsing a run with users' own networks, so that what cannot work is refused before the first step."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError

from ...config.settings import Config
from ...errors import SettingError
from ...method.autograd_pass import call_module, run_discriminators
from ...method.penalties import FAKE, WeightedPenalty
from ...models.spec import RunSpec
from ...models.state import State, copy_into, tensors_of, weights_of
from ...utils.devices import CPU, seeded
from .fitting import fit_discriminators, output_of
from .probes import Probe, discriminator_probes, generator_probe, nodes_behind, weights_behind
from .reach import warn_of_unreachable_values

# The autograd nodes that may lie between a discriminator's last activation and its output.
_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose", "TBackward", "Alias")
_AFTER_ACTIVATION = (*_RESHAPES, "Select", "Slice", "Mean", "AvgPool", "AdaptiveAvgPool", "ToCopy", "Clone")
_SQUASHING = ("Sigmoid", "Hardsigmoid", "Softmax")

Loss = Callable[[Probe, nn.Module, torch.dtype], Tensor]


def check_own_networks(spec: RunSpec, asked: Config, data: Tensor, device: torch.device, new: bool = True) -> None:
    """Raise for a network that cannot be trained, saved or sampled. The generator must have been fitted already.

    `asked` is the config as the user gave it. Each network is left channels-last, which is faster, unless its
    own code cannot take that. A run that is not `new` may go on although it cannot resume exactly.
    """
    dtype = spec.compute_dtype(device)
    if spec.generator is not None:
        generator = generator_probe(spec.generator, spec.config, len(spec.classes), device)
        _check_classes(generator)
        _check_checkpointing(generator)
        _check_gradients_arrive(generator)
        _check_any_batch(generator, spec.shape)
        _check_state_is_saved(generator, new)
        _check_strides(generator, dtype)
        _rehearse([generator], _generator_loss, dtype)
        warn_of_unreachable_values(generator, data)
    fit_discriminators(spec, device)
    discriminators = discriminator_probes(spec, device)
    for probe in discriminators:
        _check_classes(probe)
        _check_logits(probe)
        _check_checkpointing(probe)
        _check_gradients_arrive(probe)
        _check_gradients_pass_through(probe)
        _check_state_is_saved(probe, new)
        _check_strides(probe, dtype)
    try:
        _rehearse(discriminators, partial(_discriminator_loss, spec.penalty), dtype)
    except SettingError as error:
        _rehearse(discriminators, partial(_discriminator_loss, None), dtype)
        problem = f"{error}. Use ops that have a second derivative, which a penalty needs"
        if isinstance(error.__cause__, CheckpointError):
            problem = (
                "a penalty runs attention on torch's plain kernels, which activation checkpointing forgets. Turn that "
                "off, or call the attention under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
            )
        raise SettingError(f"{problem}; or give penalty=None") from error.__cause__
    if discriminators and asked.penalty == "auto":
        warnings.warn(
            "penalty='auto' means none for your own discriminators. Give penalty='r1', which often steadies training, "
            "or penalty=None to go without",
            RuntimeWarning,
            stacklevel=2,
        )


def _check_classes(probe: Probe) -> None:
    """On the CPU, since an index out of range would leave a GPU unusable for the rest of the process."""

    def failure(classes: int) -> BaseException | None:
        on_cpu = probe._replace(device=CPU, classes=classes)
        try:
            output_of(on_cpu, on_cpu.copy())
        except SettingError as error:
            return error.__cause__
        return None

    if probe.classes and (error := failure(probe.classes)) and not failure(1):
        raise SettingError(
            f"the data have {probe.classes} classes, and {probe.name} fails on some of their labels: {error}"
        ) from error


def _check_logits(probe: Probe) -> None:
    logits, count = output_of(probe, probe.copy()), probe.shape[0]
    if logits.numel() != count:
        raise SettingError(
            f"{probe.name} must give one logit for each sample; got {tuple(logits.shape)} for a batch of {count}. "
            "Give its last layer one output, or reduce a map of logits with .flatten(1).mean(1)"
        )
    node = logits.grad_fn
    while node and node.name().startswith(_AFTER_ACTIVATION):
        node = node.next_functions[0][0]
    if node and node.name().startswith(_SQUASHING):
        last = node.name().partition("Backward")[0].lower()
        raise SettingError(f"{probe.name} ends in a {last}, and must give logits; remove the {last}")


def _check_checkpointing(probe: Probe) -> None:
    """A reentrant checkpoint of the first layers shows in the graph only if autograd follows the input."""
    try:
        output = output_of(probe._replace(tracked=True), probe.copy())
    except SettingError:  # a generator may hand its latents to NumPy
        output = output_of(probe, probe.copy())
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes_behind(output)):
        raise SettingError(
            f"{probe.name} checkpoints in a way that autograd.grad cannot follow; give use_reentrant=False"
        )


def _check_gradients_arrive(probe: Probe) -> None:
    module = probe.copy()
    own = set(weights_of(module).values())
    output = output_of(probe, module)
    if not output.requires_grad:
        raise SettingError(f"{probe.name} gives an output that has no gradient; remove its detach() or no_grad()")
    reached = {weight for weight in weights_behind(output) if isinstance(weight, nn.Parameter)}
    if reached - own and own - reached:
        raise SettingError(
            f"a copy of {probe.name} still computes with weights that are not its own, and would not learn. That "
            "comes of a lambda, a hook or a compiled method that holds on to a layer; call the layer in forward"
        )


def _check_gradients_pass_through(probe: Probe) -> None:
    """In a frozen copy, only the samples can give the logits a gradient."""
    module = probe.copy()
    for weight in module.parameters():
        weight.requires_grad_(False)
    if not output_of(probe, module).requires_grad:
        raise SettingError(
            f"{probe.name} passes no gradient back to the samples, so the generator could not learn from it. Remove "
            "its detach() or no_grad(), and freeze a backbone with requires_grad_(False)"
        )


def _check_any_batch(probe: Probe, shape: tuple[int, ...]) -> None:
    """Sampling calls the generator in evaluation mode, on batches of another size."""
    other = probe._replace(shape=(probe.shape[0] + 1, *probe.shape[1:]))
    module, remedy = other.copy(), "It must take a batch of any size, also in eval() mode; read the size from its input"
    module.eval()  # an override may return nothing
    try:
        made, wanted = tuple(output_of(other, module).shape), (other.shape[0], *shape)
    except SettingError as error:
        raise SettingError(f"{error}. {remedy}") from error.__cause__
    if made != wanted:
        raise SettingError(f"the generator makes samples of shape {made}, where {wanted} are wanted. {remedy}")


def _check_state_is_saved(probe: Probe, new: bool) -> None:
    """A copy that gets only what a checkpoint holds must go on as the module itself does."""
    used, going_on = probe.copy(), probe.copy()
    for module in (used, going_on):
        output_of(probe, module, seed=1)

    def resumed(loose: State) -> Tensor:
        module = probe.copy()
        copy_into(tensors_of(module), tensors_of(used))
        for name, tensor in loose.items():
            path, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(path), attribute, tensor.detach().clone())
        return output_of(probe, module)

    like_resumed = partial(torch.allclose, resumed({}), rtol=1e-4, atol=1e-6, equal_nan=True)
    if like_resumed(output_of(probe, going_on)):
        return
    for name, tensor in _loose_tensors(used).items():
        if new and not like_resumed(resumed({name: tensor})):
            raise SettingError(
                f"{probe.name} carries {name} from call to call, which a checkpoint would lose; "
                "declare it with register_buffer"
            )
    warnings.warn(
        f"{probe.name} carries a Python value from call to call, such as a counter or a random generator of its own. "
        "A checkpoint does not hold it, so the run will not resume exactly; keep it in a buffer",
        RuntimeWarning,
        stacklevel=2,
    )


def _loose_tensors(module: nn.Module) -> State:
    """Tensors in plain attributes."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, Tensor)
    }


def _check_strides(probe: Probe, dtype: torch.dtype) -> None:
    """In bf16, oneDNN leaves part of a weight's gradient unwritten if the map is narrower than the stride."""
    if probe.device != CPU or dtype != torch.bfloat16:
        return
    module, narrow = probe.copy(), []

    def note(name: str, conv: nn.Conv1d | nn.Conv2d, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].shape[-1] < conv.stride[-1] and conv.kernel_size[-1] > 1 and weights_of(conv):
            narrow.append(name)

    for name, layer in module.named_modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d):
            layer.register_forward_pre_hook(partial(note, name))
    output_of(probe, module)
    if narrow:
        raise SettingError(
            f"layer {narrow[0]} of {probe.name} gets a map that is narrower than its stride, for which torch computes "
            "wrong gradients in bf16 on a CPU; give precision='fp32'"
        )


def _rehearse(probes: list[Probe], loss: Loss, dtype: torch.dtype) -> None:
    """Take the gradients as a step does. The networks all get one layout, since they may share weights."""
    if not any(_failure(probe, _channels_last(probe.copy()), loss, dtype) for probe in probes):
        for probe in probes:
            _channels_last(probe.module)
        return
    for probe in probes:
        if error := _failure(probe, probe.copy(), loss, dtype):
            message = f"{probe.name} fails in a training step: {type(error).__name__}: {error}"
            if not _failure(probe, probe.copy(), loss, torch.float32):
                message += ". It works in float32; give precision='fp32'"
            elif "inplace" in str(error):
                message += ". It runs twice before a backward pass, so clone() a buffer that changes"
            raise SettingError(message) from error


def _failure(probe: Probe, module: nn.Module, loss: Loss, dtype: torch.dtype) -> Exception | None:
    weights = list(weights_of(module).values())
    try:
        with seeded(0, probe.device):
            total = loss(probe, module, dtype)
            gradients = torch.autograd.grad(total, weights, materialize_grads=True) if weights else ()
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # the module's own code may raise anything
        return error
    if any(gradient.is_sparse for gradient in gradients):
        return TypeError("Adam takes no sparse gradients; give the embedding sparse=False")
    return None


def _channels_last(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            for weight in layer.parameters():
                if weight.dim() == 4:
                    weight.data = weight.data.to(memory_format=torch.channels_last)
    return module


def _generator_loss(probe: Probe, module: nn.Module, dtype: torch.dtype) -> Tensor:
    return call_module(module, dtype, *probe.inputs()).sum()


def _discriminator_loss(penalty: WeightedPenalty | None, probe: Probe, module: nn.Module, dtype: torch.dtype) -> Tensor:
    images, *labels = probe.inputs()
    blocks = [images[None]] * max(FAKE + 1, penalty.kind.blocks.stop if penalty else 0)
    parts = run_discriminators(lambda _, __, x: call_module(module, dtype, x, *labels), 1, blocks, penalty)
    # A backward pass that is marked once_differentiable leaves this node, which autograd.grad would pass by in silence.
    if any(node.name() == "torch::autograd::Error" for node in nodes_behind(parts[-1])):
        raise RuntimeError("one of its ops has no second derivative")
    return torch.stack([part.sum() for part in parts]).sum()
