"""The fused step. It is the same on every device, and never waits for one."""

import warnings
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.batches import Draws, Pass
from ..data.feeds import Feed
from ..distributed.ranks import ALONE, Ranks
from ..method.stats import Stats
from ..models.spec import AdamSpec, RunSpec
from ..models.state import DRAWN, RAW_LAM, STEP, Batch, State, booster_state, copied, copy_into
from ..ops import Ops
from ..ops.losses import GeneratorSide
from ..ops.optimiser import AdamBuffers
from .bank import Bank
from .custom.adaptors import OwnDiscriminators, OwnGenerator
from .custom.capturable import why_no_capture, why_not_capturable
from .custom.formulas import formula_probes
from .dispatch.branching import capturer_for
from .flat import FlatWeights
from .generator import FusedGenerator
from .graph import Graphs
from .protocols import Discriminators, Generator
from .schedule import DeviceSchedule


class _ParamGroup(NamedTuple):
    """Weights that share a rate, as the arguments of the Adam op."""

    adam: AdamSpec
    buffers: AdamBuffers
    updates_done: Tensor


class Engine:
    def __init__(
        self, spec: RunSpec, feed: Feed, state: State, dtype: torch.dtype, ops: Ops, ranks: Ranks = ALONE
    ) -> None:
        self._spec, self._ops, self._ranks = spec, ops, ranks
        self._draws = Draws(spec, feed, ops, ranks.rank)
        config, device = spec.config, feed.device

        # The flat buffer holds the generator, then Λ, then the discriminators.
        self._flat = flat = FlatWeights(device, dtype)
        self._generator: Generator = (
            FusedGenerator(spec, flat, ops) if spec.generator is None else OwnGenerator(spec, flat, ops)
        )
        averaged = flat.size if config.ema else 0
        self._raw_lam = flat.reserve([RAW_LAM], ())
        first_critic = flat.size
        self._critics: Discriminators = (
            Bank(spec, flat, ops) if spec.discriminators is None else OwnDiscriminators(spec, flat, ops)
        )
        flat.allocate(averaged, stats=Stats.row_length(config.discriminators))
        self._stats = Stats.unpacked(flat.stats)

        # What the ranks exchange. Every collective claims to write `_collectives`, so that all ranks keep one order.
        self._critic_gradients = flat.gradients[first_critic:]
        self._stats_and_generator_gradients = flat.exchanged[: len(flat.exchanged) - len(self._critic_gradients)]
        self._collectives = flat.zeros()

        self._schedule = DeviceSchedule(spec.schedule, flat.weights, ops)
        self._step_spec = spec.new_step(flat.weights).with_scheduled(self._schedule.values)
        self._steps_done = torch.tensor(int(state[STEP]), device=device)
        self._updates_done = self._steps_done * config.critic_steps
        self._generator_groups, self._critic_groups = self._param_groups(first_critic)

        self._shapes = {name: tensor.shape for name, tensor in state.items()}
        copy_into(self._tensors(), state)
        flat.compute_weights.copy_(flat.weights[: len(flat.compute_weights)])
        self._graphs = self._new_graphs(device)

    def _param_groups(self, first_critic: int) -> tuple[list[_ParamGroup], list[_ParamGroup]]:
        """The generator's and the discriminators'. Adam counts its own updates, so no two share a counter."""
        flat, spec = self._flat, self._step_spec
        first_lam = self._raw_lam.start if spec.lam_adam else first_critic
        first_head = flat.start_of_heads() if spec.head_adam else flat.size
        generator = [_ParamGroup(spec.generator_adam, flat.adam_buffers(0, first_lam), self._steps_done)]
        critics = [
            _ParamGroup(spec.discriminator_adam, flat.adam_buffers(first_critic, first_head), self._updates_done)
        ]
        if spec.lam_adam:
            lam = flat.adam_buffers(first_lam, first_critic)
            generator.append(_ParamGroup(spec.lam_adam, lam, self._steps_done.clone()))
        if spec.head_adam:
            heads = flat.adam_buffers(first_head, flat.size)
            critics.append(_ParamGroup(spec.head_adam, heads, self._updates_done.clone()))
        return generator, critics

    def _new_graphs(self, device: torch.device) -> Graphs:
        flat, config = self._flat, self._spec.config
        carried = [flat.weights, flat.mean, flat.square, flat.compute_weights, flat.average, flat.stats]
        carried += [group.updates_done for group in (*self._generator_groups, *self._critic_groups)]
        carried += self._buffers().values()
        probes = formula_probes(self._step_spec.game, config.discriminators, config.batch_size, device)
        reason = why_not_capturable(probes)
        if reason and device.type == "cpu":  # people try an idea on a laptop first
            warnings.warn(f"on a GPU the step would run without a CUDA graph: {reason}", RuntimeWarning, stacklevel=4)
        capturer = capturer_for(self._ops, self._steps_done)
        return Graphs(device, carried, lambda: reason or why_no_capture(self._spec, device), capturer)

    def step(self, given: Batch = DRAWN) -> None:
        self._graphs.run(lambda *inputs: self._step(Batch(*inputs)), *given)

    def drop_graphs(self) -> None:
        self._graphs.drop()

    def stats(self) -> Tensor:
        return self._flat.stats.clone()  # the next step overwrites them

    def state(self, prefixes: tuple[str, ...] = ("",), wait: bool = True) -> State:
        return {
            name: tensor.view(self._shapes[name]) for name, tensor in copied(self._tensors(), prefixes, wait).items()
        }

    def _tensors(self) -> State:
        return self._flat.named_views() | self._buffers()

    def _buffers(self) -> State:
        return (
            self._generator.buffers()
            | self._critics.buffers()
            | booster_state(self._step_spec.game.booster)
            | {STEP: self._steps_done}
        )

    def _step(self, given: Batch) -> None:
        config, draws, ops = self._spec.config, self._draws, self._ops
        update = self._updates_done  # the discriminators' Adam advances it in place
        self._schedule.update(self._steps_done)
        for critic_step in range(config.critic_steps):
            last = critic_step == config.critic_steps - 1
            simultaneous = last and config.update == "simultaneous"
            batch = draws.batch(update, given, critic_step)
            fake = self._generator.forward(batch, trains=last)

            drawn = draws.critic_pass(update, batch, fake, self._step_spec.penalty)
            logits = self._gradients(drawn, for_critics=True, for_generator=simultaneous)
            self._all_reduce(self._flat.exchanged if simultaneous else self._critic_gradients)
            for group in self._critic_groups:
                ops.adam(*group)
            if booster := self._step_spec.game.booster:
                booster.learn(*logits, update)
        if config.update == "alternating":
            self._gradients(draws.generator_pass(update - 1, batch, fake), for_critics=False, for_generator=True)
            self._all_reduce(self._stats_and_generator_gradients)
        for group in self._generator_groups:
            ops.adam(*group)

    def _gradients(self, drawn: Pass, for_critics: bool, for_generator: bool) -> tuple[Tensor, Tensor]:
        """Write either player's gradients, or both. The generator's come with the stats.

        Returns the real and fake logits of all ranks.
        """
        real, fake = self._all_gather(*self._critics.forward(drawn))
        d_logits = real.new_empty(len(real), 2, real.shape[1]) if for_critics else None
        generator = None
        if for_generator:
            generator = GeneratorSide(
                raw_lam=self._raw_lam.weight[0],
                samples=drawn.inputs.fake,
                d_logits=real.new_empty(real.shape),
                d_raw_lam=self._raw_lam.gradient[0],
                stats=self._stats._replace(penalties=real.new_empty(0)),
            )
        self._ops.loss(self._step_spec.game, real, fake, d_logits, generator)

        d_logits_generator = None if generator is None else self._ranks.share(generator.d_logits)
        d_logits_critic = None if d_logits is None else self._ranks.share(d_logits)
        if image_grads := self._critics.backward(d_logits_critic, d_logits_generator, self._stats.penalties):
            self._generator.backward(image_grads)
        return real, fake

    def _all_gather(self, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
        if self._ranks.size == 1:
            return real, fake
        return self._ops.task(partial(self._ranks.joined, real, fake), [real, fake], [self._collectives])

    def _all_reduce(self, tensor: Tensor) -> None:
        """Average over the ranks, in place."""
        if self._ranks.size > 1:
            self._ops.task(partial(self._ranks.average_, tensor), [tensor], [tensor, self._collectives])
