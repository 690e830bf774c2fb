"""Users' own modules in the fused step. Autograd runs them, and their weights live in the flat buffer.

Each pass through a module is a task on a named stream, and so is its backward pass.
"""

from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from itertools import product, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...data.batches import Pass
from ...method.autograd_pass import call_module, run_pass
from ...method.penalties import FAKE, MIXED, REAL
from ...models.conditioning import network_inputs
from ...models.networks import copy_of
from ...models.spec import RunSpec
from ...models.state import DISCRIMINATORS, GENERATOR, Batch, State, tensors_of, weights_of
from ...ops import Ops
from ...ops.generator_layers import ImageGrads
from ...utils.torch_internals import foreach_add_, foreach_copy_, tensors_in
from ..dispatch.plan import PlannedOps
from ..flat import FlatWeights
from .anchors import Anchors
from .independence import streams_of_passes
from .probes import weights_behind

_INPUTS = "inputs"  # the stream that mixes and augments the images

Root = tuple[Tensor, Tensor | None]  # of a backward pass: an output, and its cotangent unless it is a scalar
Gradients = dict[int, Tensor]  # of the weights that one backward pass reaches, by their positions among the module's


class _Adaptor:
    def __init__(self, module: nn.Module | None, prefix: str, flat: FlatWeights, ops: Ops) -> None:
        assert module is not None
        self._module = copy_of(module, flat.device, flat.dtype)
        self._prefix, self._flat, self._ops = prefix, flat, ops
        self._weights = weights_of(self._module)
        first = flat.size
        self._slots = [flat.adopt(prefix + name, weight) for name, weight in self._weights.items()]
        self._slot_of = {id(weight): index for index, weight in enumerate(self._weights.values())}
        self._span = slice(first, flat.size)
        self._anchors: Anchors | None = None

    def buffers(self) -> State:
        """What the module keeps besides the weights that train."""
        return {self._prefix + name: t for name, t in tensors_of(self._module).items() if name not in self._weights}

    @property
    def _flat_weights(self) -> Tensor:
        return self._flat.weights[self._span]

    def _run(self, module: nn.Module, *inputs: Tensor) -> Tensor:
        self._anchors = self._anchors or Anchors(self._module)  # only now do the weights lie in the flat buffer
        return call_module(module, self._flat.compute_dtype, *inputs).to(self._flat.dtype)  # it may give float64

    def _gradients_of(self, roots: list[Root]) -> Gradients:
        roots = [(y, dy) for y, dy in roots if y.requires_grad]
        used = sorted({self._slot_of[id(w)] for y, _ in roots for w in weights_behind(y) if id(w) in self._slot_of})
        if not used:  # such as a frozen discriminator's pass
            return {}
        weights = list(self._weights.values())
        ys, dys = zip(*roots, strict=True)
        gradients = torch.autograd.grad(ys, [weights[index] for index in used], dys, materialize_grads=True)
        return {index: gradient.detach() for index, gradient in zip(used, gradients, strict=True)}

    def _write_sum(self, passes: list[Gradients]) -> None:
        """Write each weight's gradient: the sum over the passes that use it, in their order."""
        targets = [slot.standard(slot.gradient[0]) for slot in self._slots]
        terms: list[list[Tensor]] = [[] for _ in targets]
        for gradients in passes:
            for index, gradient in gradients.items():
                terms[index].append(gradient)
        for target, of_weight in zip(targets, terms, strict=True):
            if not of_weight:
                target.zero_()
        for turn, nth_terms in enumerate(zip_longest(*terms)):
            chosen = [index for index, term in enumerate(nth_terms) if term is not None]
            (foreach_add_ if turn else foreach_copy_)([targets[i] for i in chosen], [nth_terms[i] for i in chosen])

    def _finish(self, passes: list[Gradients]) -> None:
        """After the last backward pass: write the gradients, and put back any tensor that the module has replaced."""
        assert self._anchors
        anchors = self._anchors

        def finish() -> None:
            if passes:
                self._write_sum(passes)
            anchors.settle()

        # Writing the weights puts this after every pass, since each reads them.
        reads = [gradient for gradients in passes for gradient in gradients.values()]
        reads += [*self._module.parameters(), *self._module.buffers()]
        self._ops.task(finish, reads, [self._flat_weights, self._flat.gradients[self._span]])


class OwnGenerator(_Adaptor):
    """A user's generator, on one stream."""

    def __init__(self, spec: RunSpec, flat: FlatWeights, ops: Ops) -> None:
        super().__init__(spec.generator, GENERATOR, flat, ops)
        self._batches = spec.config.batches

    def forward(self, batch: Batch, trains: bool) -> Tensor:
        def forward() -> Tensor:
            inputs = network_inputs(batch.latents.to(self._flat.dtype, copy=True), batch.labels)
            with torch.set_grad_enabled(trains):
                self._samples = self._run(self._module, *inputs).unflatten(0, (self._batches, -1))
            return self._samples.detach()

        return self._ops.task(forward, tensors_in((batch.latents, batch.labels, self._flat_weights)), [], GENERATOR)

    def backward(self, image_grads: ImageGrads) -> None:
        def backward() -> Gradients:
            return self._gradients_of([(self._samples, image_grads.total(self._batches))])

        gradients = self._ops.task(backward, tensors_in((image_grads, self._flat_weights)), [], GENERATOR)
        del self._samples
        self._finish([gradients])


class _Outputs(NamedTuple):
    """Of one discriminator on one block of images, with their autograd graph."""

    logits: Tensor  # [B]
    penalty: Tensor | None  # []


class OwnDiscriminators(_Adaptor):
    """The bank's shortcuts are wrong for batch norm and smooth activations, so none is taken here."""

    def __init__(self, spec: RunSpec, flat: FlatWeights, ops: Ops) -> None:
        super().__init__(spec.discriminators, DISCRIMINATORS, flat, ops)
        self._members = list(self._module.children())
        # Only a plan has streams, so nothing else needs the trace.
        self._streams = streams_of_passes(spec, flat.device) if isinstance(ops, PlannedOps) else None

    def forward(self, drawn: Pass) -> tuple[Tensor, Tensor]:
        self._fake = drawn.inputs.fake.detach().requires_grad_()
        inputs = drawn.inputs._replace(fake=self._fake)
        self._blocks = self._ops.task(inputs.blocks, tensors_in(inputs), [], _INPUTS)
        self._passes: dict[tuple[int, int], _Outputs] = {}  # by discriminator and block
        self._fakes_seen: list[Tensor] = []
        for index, block in product(range(len(self._members)), range(len(self._blocks))):
            images = self._blocks[block].detach()[index % len(self._blocks[block])]
            if block == FAKE:
                self._fakes_seen.append(images.requires_grad_())
            labels = None if drawn.labels is None else drawn.labels[index]
            reads = tensors_in((images, labels, drawn.penalty, self._flat_weights))
            run = partial(self._pass, drawn, index, block, images, labels)
            self._passes[index, block] = self._ops.task(run, reads, [], self._stream(index, block))
        return self._logits(REAL), self._logits(FAKE)

    def backward(
        self, d_logits_critic: Tensor | None, d_logits_generator: Tensor | None, penalties_out: Tensor
    ) -> ImageGrads | None:
        # The fakes' gradient comes first, so that the generator's backward pass runs beside the rest.
        retain = d_logits_critic is not None
        image_grads = None if d_logits_generator is None else self._image_grads(d_logits_generator, retain)
        gradients = [] if d_logits_critic is None else self._weight_gradients(d_logits_critic)
        if penalties := [each.penalty.detach() for each in self._passes.values() if each.penalty is not None]:
            torch.sum(torch.stack(penalties).view(len(self._members), -1), 1, out=penalties_out)
        del self._passes, self._blocks, self._fake, self._fakes_seen
        self._finish(gradients)
        return image_grads

    def _stream(self, index: int, block: int) -> Hashable:
        return self._streams[index][block] if self._streams else DISCRIMINATORS

    def _pass(self, drawn: Pass, index: int, block: int, images: Tensor, labels: Tensor | None) -> _Outputs:
        def forward(own: Tensor) -> Tensor:
            return self._run(self._members[index], *network_inputs(own, labels))

        penalty = drawn.penalty
        logits, gradient = run_pass(forward, images, penalty is not None and block in penalty.kind.blocks)
        if penalty is None or gradient is None:
            return _Outputs(logits, None)
        return _Outputs(logits, penalty.of(gradient.reshape(1, 1, len(images), -1).square().sum(-1))[0])

    def _logits(self, block: int) -> Tensor:
        return torch.stack([self._passes[index, block].logits.detach() for index in range(len(self._members))])

    def _weight_gradients(self, d_logits: Tensor) -> list[Gradients]:
        """From each discriminator's ∂loss/∂logit [N, 2, B] and its penalty, with one backward pass for each stream."""
        roots: defaultdict[Hashable, list[Root]] = defaultdict(list)
        for (index, block), (logits, penalty) in self._passes.items():
            if block != MIXED:
                roots[self._stream(index, block)].append((logits, d_logits[index, block]))
            if penalty is not None:
                roots[self._stream(index, block)].append((penalty, None))
        reads = [d_logits, self._flat_weights]
        return [self._ops.task(partial(self._gradients_of, each), reads, [], stream) for stream, each in roots.items()]

    def _image_grads(self, d_logits: Tensor, retain: bool) -> ImageGrads:
        """From ∂F/∂(fake logit) [N, B], back through each discriminator, and then through the augmentation."""

        def through_members(indices: list[int]) -> dict[int, Tensor]:
            logits = [self._passes[index, FAKE].logits for index in indices]
            images = [self._fakes_seen[index] for index in indices]
            cotangents = [d_logits[index] for index in indices]
            gradients = torch.autograd.grad(logits, images, cotangents, retain_graph=retain, materialize_grads=True)
            return {index: gradient.detach() for index, gradient in zip(indices, gradients, strict=True)}

        def through_inputs() -> Tensor:
            block, stacked = self._blocks[FAKE], torch.stack([seen[index] for index in sorted(seen)])
            return torch.autograd.grad(block, self._fake, stacked.sum_to_size(block.shape))[0].detach()

        members: defaultdict[Hashable, list[int]] = defaultdict(list)
        for index in range(len(self._members)):
            members[self._stream(index, FAKE)].append(index)
        seen: dict[int, Tensor] = {}
        for stream, indices in members.items():
            seen |= self._ops.task(partial(through_members, indices), [d_logits, self._flat_weights], [], stream)
        return ImageGrads(self._ops.task(through_inputs, list(seen.values()), [], _INPUTS))
