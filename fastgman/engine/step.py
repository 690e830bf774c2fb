"""The fused step. It is the same on every device, and never waits for one."""

import torch
from torch import Tensor

from ..data.batches import Draws
from ..data.feeds import Feed
from ..distributed.ranks import ALONE, Ranks
from ..method.game import Game, Stats
from ..models.spec import RunSpec
from ..models.state import RAW_LAM, STEP, State, booster_state, copied, copy_into
from ..ops import Ops
from ..ops.losses import GeneratorsSide
from .bank import Bank
from .custom.adaptors import OwnDiscriminators, OwnGenerator
from .custom.capturable import why_no_capture
from .flat import FlatWeights
from .generator import Generator
from .graph import Graphs


class Engine:
    def __init__(
        self, spec: RunSpec, feed: Feed, state: State, dtype: torch.dtype, ops: Ops, ranks: Ranks = ALONE
    ) -> None:
        self._config = config = spec.config
        self._ops, self._ranks, self._draws = ops, ranks, Draws(spec, feed, ops, ranks.rank)
        self._flat = flat = FlatWeights(feed.device, dtype)
        own_generator, own_critics = spec.generator, spec.discriminators
        self._generator = (
            Generator(spec, flat, ops) if own_generator is None else OwnGenerator(config, own_generator, flat, ops)
        )
        averaged = flat.size if config.ema else 0
        self._raw_lam = flat.reserve([RAW_LAM], ())
        self._generator_span, self._critic_span = slice(0, flat.size), slice(flat.size, None)
        self._critics = Bank(spec, flat, ops) if own_critics is None else OwnDiscriminators(config, own_critics, flat)
        flat.allocate(averaged, stats=4 * config.discriminators + 4)
        self._game, self._penalties = Game(config, flat.weights), Stats.unpacked(flat.stats).penalties
        self._steps_done = torch.tensor(0, device=feed.device)
        self._updates_done = torch.tensor(int(state[STEP]) * config.critic_steps, device=feed.device)

        self._shapes = {name: tensor.shape for name, tensor in state.items()}
        copy_into(self._tensors(), state)
        flat.rounded.copy_(flat.weights[: len(flat.rounded)])
        carried = [flat.weights, flat.mean, flat.square, flat.rounded, flat.average, self._updates_done]
        carried += self._buffers().values()
        self._graphs = Graphs(feed.device, carried, lambda: why_no_capture(spec, feed.device))

    def step(self, real: Tensor | None = None, latents: Tensor | None = None) -> None:
        self._graphs.run(self._step, real, latents)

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
            self._generator.buffers() | self._critics.buffers() | booster_state(self._game) | {STEP: self._steps_done}
        )

    def _step(self, real: Tensor | None, latents: Tensor | None) -> None:
        config, draws, critics, update = self._config, self._draws, self._critics, self._updates_done
        exchanged, split = self._flat.exchanged, self._critic_span.start - self._flat.size  # counted from the end
        for turn in range(config.critic_steps):
            last = turn == config.critic_steps - 1
            together = last and config.update == "simultaneous"
            x = draws.real(update) if real is None else real[turn]
            fake = self._generator.forward(draws.latents(update) if latents is None else latents[turn], trains=last)

            logits = self._ranks.joined(*critics.forward(draws.critic_pass(update, x, fake)))
            image_grads = critics.backward(*self._head(*logits, True, fake if together else None), self._penalties)
            if image_grads:
                self._generator.backward(image_grads)
            self._ranks.average_(exchanged if together else exchanged[split:])
            self._adam(self._critic_span, update, config.critic_lr, config.clip, None)
            if self._game.booster:
                self._game.booster.learn(*logits, update)
        if config.update == "alternating":
            logits = self._ranks.joined(*critics.forward(draws.generator_pass(update - 1, x, fake)))
            image_grads = critics.backward(*self._head(*logits, False, fake), self._penalties)
            assert image_grads
            self._generator.backward(image_grads)
            self._ranks.average_(exchanged[:split])
        self._adam(self._generator_span, self._steps_done, config.lr, None, config.ema)

    def _head(
        self, real: Tensor, fake: Tensor, for_critics: bool, samples: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Logits [N, B] -> this rank's s = ∂(a discriminator's loss)/∂logit [N, 2, B] and g = ∂F/∂(fake logit) [N, B].

        g, the stats and Λ's gradient are made only if the generator's `samples` are given.
        """
        s, side, lam = real.new_empty(len(real), 2, real.shape[1]) if for_critics else None, None, self._raw_lam
        if samples is not None:
            side = GeneratorsSide(lam.weight[0], samples, real.new_empty(real.shape), lam.gradient[0], self._flat.stats)
        self._ops.loss(self._game, real, fake, s, side)
        return None if s is None else self._ranks.share(s), None if side is None else self._ranks.share(side.g)

    def _adam(self, span: slice, done: Tensor, lr: float, clip: float | None, ema: float | None) -> None:
        flat = self._flat
        buffers = (flat.weights, flat.gradients, flat.mean, flat.square, flat.rounded, flat.average)
        self._ops.adam(*(buffer[span] for buffer in buffers), done, lr, self._config.betas, clip, ema)
