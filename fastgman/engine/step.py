"""The fused step. It is the same on every device, and never waits for one."""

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
from .custom.capturable import why_no_capture
from .flat import FlatWeights
from .generator import FusedGenerator
from .graph import Graphs
from .protocols import Discriminators, Generator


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
            FusedGenerator(spec, flat, ops) if spec.generator is None else OwnGenerator(config, spec.generator, flat)
        )
        averaged = flat.size if config.ema else 0
        self._raw_lam = flat.reserve([RAW_LAM], ())
        first_critic = flat.size
        self._critics: Discriminators = (
            Bank(spec, flat, ops) if spec.discriminators is None else OwnDiscriminators(spec.discriminators, flat)
        )
        flat.allocate(averaged, stats=Stats.row_length(config.discriminators))
        self._generator_buffers = flat.adam_buffers(slice(first_critic))
        self._critic_buffers = flat.adam_buffers(slice(first_critic, None))
        self._stats_and_generator_gradients = flat.exchanged[: first_critic - flat.size]

        self._game, self._stats = spec.new_game(flat.weights), Stats.unpacked(flat.stats)
        self._steps_done = torch.tensor(0, device=feed.device)
        self._updates_done = torch.tensor(int(state[STEP]) * config.critic_steps, device=feed.device)

        self._shapes = {name: tensor.shape for name, tensor in state.items()}
        copy_into(self._tensors(), state)
        flat.compute_weights.copy_(flat.weights[: len(flat.compute_weights)])
        carried = [flat.weights, flat.mean, flat.square, flat.compute_weights, flat.average, self._updates_done]
        carried += self._buffers().values()
        self._graphs = Graphs(feed.device, carried, lambda: why_no_capture(spec, feed.device))

    def step(self, given: Batch = DRAWN) -> None:
        self._graphs.run(lambda *inputs: self._step(Batch(*inputs)), *given)

    def drop_graphs(self) -> None:
        self._graphs.drop()

    def stats(self) -> Tensor:
        return self._flat.stats.clone()  # the next step overwrites them

    def state(self) -> State:
        return {name: tensor.view(self._shapes[name]) for name, tensor in copied(self._tensors()).items()}

    def _tensors(self) -> State:
        return self._flat.named_views() | self._buffers()

    def _buffers(self) -> State:
        return (
            self._generator.buffers()
            | self._critics.buffers()
            | booster_state(self._game.booster)
            | {STEP: self._steps_done}
        )

    def _step(self, given: Batch) -> None:
        config, draws, update = self._spec.config, self._draws, self._updates_done
        for turn in range(config.critic_steps):
            last = turn == config.critic_steps - 1
            together = last and config.update == "simultaneous"
            batch = draws.batch(update, given, turn)
            fake = self._generator.forward(batch, trains=last)

            logits = self._backward(draws.critic_pass(update, batch, fake), True, fake if together else None)
            self._ranks.average_(self._flat.exchanged if together else self._critic_buffers.gradients)
            self._ops.adam(self._spec.discriminator_adam, self._critic_buffers, update)
            if self._game.booster:
                self._game.booster.learn(*logits, update)
        if config.update == "alternating":
            self._backward(draws.generator_pass(update - 1, batch, fake), False, fake)
            self._ranks.average_(self._stats_and_generator_gradients)
        self._ops.adam(self._spec.generator_adam, self._generator_buffers, self._steps_done)

    def _backward(self, inputs: Pass, for_critics: bool, samples: Tensor | None) -> tuple[Tensor, Tensor]:
        """Write the discriminators' gradients if asked. Given the fakes, also write the generator's and the stats.

        Returns the real and fake logits of all ranks.
        """
        real, fake = self._ranks.joined(*self._critics.forward(inputs))
        d_logits = real.new_empty(len(real), 2, real.shape[1]) if for_critics else None
        side = None
        if samples is not None:
            lam, stats = self._raw_lam, self._stats._replace(penalties=real.new_empty(0))
            side = GeneratorSide(lam.weight[0], samples, real.new_empty(real.shape), lam.gradient[0], stats)
        self._ops.loss(self._game, real, fake, d_logits, side)

        for_generator = None if side is None else self._ranks.share(side.d_logits)
        for_themselves = None if d_logits is None else self._ranks.share(d_logits)
        if image_grads := self._critics.backward(for_themselves, for_generator, self._stats.penalties):
            self._generator.backward(image_grads)
        return real, fake
