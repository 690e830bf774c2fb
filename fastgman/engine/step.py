"""The fused step. It is the same on every device, and never waits for one."""

import torch
from torch import Tensor

from ..architecture import Architecture
from ..draws import Draws
from ..feeds import Feed
from ..game import Game, Stats
from ..ops import Ops
from ..state import RAW_LAM, STEP, State, booster_state, copied, copy_into
from .adaptors import OwnDiscriminators, OwnGenerator
from .bank import Bank
from .capturable import obstacle_in
from .flat import FlatWeights
from .generator import Generator
from .graph import Graphs


class Engine:
    def __init__(self, architecture: Architecture, feed: Feed, state: State, dtype: torch.dtype, ops: Ops) -> None:
        self._config, self._ops = config, _ = architecture.config, ops
        self._draws = Draws(architecture, feed, ops)
        self._flat = flat = FlatWeights(feed.device, dtype)
        own_generator, own_critics = architecture.generator, architecture.discriminators
        self._generator = (
            Generator(architecture, flat, ops)
            if own_generator is None
            else OwnGenerator(config, own_generator, flat, ops)
        )
        averaged = flat.size if config.ema else 0
        self._raw_lam = flat.reserve([RAW_LAM], ())
        self._generator_span, self._critic_span = slice(0, flat.size), slice(flat.size, None)
        self._critics = (
            Bank(architecture, flat, ops) if own_critics is None else OwnDiscriminators(config, own_critics, flat)
        )
        flat.allocate(averaged)
        self._game = Game(config, flat.weights, ops.log_loss, ops.soft_mean)
        self._steps_done = torch.tensor(0, device=feed.device)
        self._stats, self._penalties = flat.zeros(4 * config.discriminators + 4), flat.zeros(config.discriminators)

        self._shapes = {name: tensor.shape for name, tensor in state.items()}
        copy_into(self._tensors(), state)
        flat.rounded.copy_(flat.weights[: len(flat.rounded)])
        carried = [flat.weights, flat.mean, flat.square, flat.rounded, flat.average, *self._buffers().values()]
        self._graphs = Graphs(feed.device, carried, lambda: obstacle_in(architecture, feed.device))

    def step(self, real: Tensor | None = None, latents: Tensor | None = None) -> None:
        self._graphs.run(self._step, real, latents)

    def stats(self) -> Tensor:
        return self._stats.clone()  # the next step overwrites them

    def state(self) -> State:
        return {name: tensor.view(self._shapes[name]) for name, tensor in copied(self._tensors()).items()}

    def _tensors(self) -> State:
        return self._flat.named_views() | self._buffers()

    def _buffers(self) -> State:
        return (
            self._generator.buffers() | self._critics.buffers() | booster_state(self._game) | {STEP: self._steps_done}
        )

    def _step(self, real: Tensor | None, latents: Tensor | None) -> None:
        config, draws, critics = self._config, self._draws, self._critics
        for turn in range(config.critic_steps):
            last = turn == config.critic_steps - 1
            update = self._steps_done * config.critic_steps + turn
            x = draws.real(update) if real is None else real[turn]
            fake = self._generator.forward(draws.latents(update) if latents is None else latents[turn], trains=last)

            logits = critics.forward(draws.critic_pass(update, x, fake))
            s, g = self._head(*logits, True, fake if last and config.update == "simultaneous" else None)
            fake_gradient = critics.backward(s, g, self._penalties)
            self._adam(self._critic_span, update + 1, config.critic_lr, config.clip, None)
            if self._game.booster:
                self._game.booster.learn(*logits, update + 1)
        if config.update == "alternating":
            logits = critics.forward(draws.generator_pass(update, x, fake))
            fake_gradient = critics.backward(*self._head(*logits, False, fake), self._penalties)

        assert fake_gradient is not None
        if config.penalty:  # under simultaneous updates they are known only after the stats
            Stats.unpacked(self._stats).penalties.copy_(self._penalties)
        self._generator.backward(fake_gradient)
        self._adam(self._generator_span, self._steps_done.add_(1), config.lr, None, config.ema)

    def _head(
        self, real: Tensor, fake: Tensor, for_critics: bool, samples: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Logits [N, B] -> s = ∂(a discriminator's loss)/∂logit [N, 2, B] and g = ∂F/∂(fake logit) [N, B].

        g, the stats and Λ's gradient are made only if the generator's `samples` are given. Autograd runs over these few
        numbers alone, so any row of the table of objectives works here as it stands.
        """
        real, fake, raw_lam = (tensor.detach().requires_grad_() for tensor in (real, fake, self._raw_lam.weight[0]))
        values, s, g = self._game.values(real, fake), None, None
        if for_critics:
            loss = self._game.critic_loss(real, fake, values)
            s = torch.stack(torch.autograd.grad(loss, (real, fake), retain_graph=samples is not None), dim=1)
        if samples is not None:
            loss, parts = self._game.generator_loss(real, fake, values, raw_lam)
            g, lam_gradient = torch.autograd.grad(loss, (fake, raw_lam), materialize_grads=True)
            self._raw_lam.gradient.copy_(lam_gradient.detach())
            self._game.stats(values, parts, g, samples, self._penalties).packed(out=self._stats)
        return s, g

    def _adam(self, span: slice, number: Tensor, lr: float, clip: float | None, ema: float | None) -> None:
        flat = self._flat
        buffers = (flat.weights, flat.gradients, flat.mean, flat.square, flat.rounded, flat.average)
        self._ops.adam(*(buffer[span] for buffer in buffers), number, lr, self._config.betas, clip, ema)
