"""The fused step. It is the same on every device, and never waits for one."""

import warnings
from functools import partial

import torch
from torch import Tensor

from ..data.batches import Draws, Pass
from ..data.feeds import Feed
from ..distributed.ranks import ALONE, Ranks
from ..method.stats import Stats
from ..models.spec import RunSpec
from ..models.state import DRAWN, RAW_LAM, STEP, Batch, State, booster_state, copied, copy_into
from ..ops import Ops
from ..ops.losses import GeneratorSide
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


class Engine:
    def __init__(
        self, spec: RunSpec, feed: Feed, state: State, dtype: torch.dtype, ops: Ops, ranks: Ranks = ALONE
    ) -> None:
        self._spec, self._ops, self._ranks = spec, ops, ranks
        self._draws = Draws(spec, feed, ops, ranks.rank)
        config = spec.config

        # The flat buffer holds the generator, then Λ, then the discriminators.
        self._flat = flat = FlatWeights(feed.device, dtype)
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
        self._stats_and_generator_gradients = flat.exchanged[: first_critic - flat.size]
        self._generator_buffers = flat.adam_buffers(slice(self._raw_lam.start if spec.lam_adam else first_critic))
        self._lam_buffers = flat.adam_buffers(slice(self._raw_lam.start, first_critic))
        self._critic_buffers = flat.adam_buffers(slice(first_critic, None))

        self._schedule = DeviceSchedule(spec.schedule, flat.weights, ops)
        self._rules = spec.new_step(flat.weights).with_scheduled(self._schedule.values)
        self._collectives = flat.zeros()  # every collective claims to write this, so that all ranks keep one order
        self._steps_done = torch.tensor(0, device=feed.device)
        self._lam_updates_done = torch.tensor(int(state[STEP]), device=feed.device)
        self._updates_done = torch.tensor(int(state[STEP]) * config.critic_steps, device=feed.device)

        self._shapes = {name: tensor.shape for name, tensor in state.items()}
        copy_into(self._tensors(), state)
        flat.compute_weights.copy_(flat.weights[: len(flat.compute_weights)])
        carried = [flat.weights, flat.mean, flat.square, flat.compute_weights, flat.average, flat.stats]
        carried += [self._updates_done, self._lam_updates_done, *self._buffers().values()]
        formulas = why_not_capturable(
            formula_probes(self._rules.game, config.discriminators, config.batch_size, feed.device)
        )
        if formulas and feed.device.type == "cpu":  # people try an idea on a laptop first
            warnings.warn(f"on a GPU the step would run without a CUDA graph: {formulas}", RuntimeWarning, stacklevel=3)
        capturer = capturer_for(ops, self._steps_done)
        self._graphs = Graphs(feed.device, carried, lambda: formulas or why_no_capture(spec, feed.device), capturer)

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
            | booster_state(self._rules.game.booster)
            | {STEP: self._steps_done}
        )

    def _step(self, given: Batch) -> None:
        config, rules, draws, ops = self._spec.config, self._rules, self._draws, self._ops
        update = self._updates_done
        self._schedule.update(self._steps_done)
        for turn in range(config.critic_steps):
            last = turn == config.critic_steps - 1
            together = last and config.update == "simultaneous"
            batch = draws.batch(update, given, turn)
            fake = self._generator.forward(batch, trains=last)

            drawn = draws.critic_pass(update, batch, fake, rules.penalty)
            logits = self._gradients(drawn, for_critics=True, samples=fake if together else None)
            self._average(self._flat.exchanged if together else self._critic_buffers.gradients)
            ops.adam(rules.discriminator_adam, self._critic_buffers, update)
            if booster := rules.game.booster:
                booster.learn(*logits, update)
        if config.update == "alternating":
            self._gradients(draws.generator_pass(update - 1, batch, fake), for_critics=False, samples=fake)
            self._average(self._stats_and_generator_gradients)
        ops.adam(rules.generator_adam, self._generator_buffers, self._steps_done)
        if lam_adam := self._spec.lam_adam:
            ops.adam(lam_adam, self._lam_buffers, self._lam_updates_done)

    def _gradients(self, drawn: Pass, for_critics: bool, samples: Tensor | None) -> tuple[Tensor, Tensor]:
        """Write the discriminators' gradients if asked. Given the fakes, also write the generator's and the stats.

        Returns the real and fake logits of all ranks.
        """
        real, fake = self._joined(*self._critics.forward(drawn))
        d_logits = real.new_empty(len(real), 2, real.shape[1]) if for_critics else None
        side = None
        if samples is not None:
            lam, stats = self._raw_lam, self._stats._replace(penalties=real.new_empty(0))
            side = GeneratorSide(lam.weight[0], samples, real.new_empty(real.shape), lam.gradient[0], stats)
        self._ops.loss(self._rules.game, real, fake, d_logits, side)

        for_generator = None if side is None else self._ranks.share(side.d_logits)
        for_themselves = None if d_logits is None else self._ranks.share(d_logits)
        if image_grads := self._critics.backward(for_themselves, for_generator, self._stats.penalties):
            self._generator.backward(image_grads)
        return real, fake

    def _joined(self, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
        if self._ranks.size == 1:
            return real, fake
        return self._ops.task(partial(self._ranks.joined, real, fake), [real, fake], [self._collectives])

    def _average(self, tensor: Tensor) -> None:
        if self._ranks.size > 1:
            self._ops.task(partial(self._ranks.average_, tensor), [tensor], [tensor, self._collectives])
