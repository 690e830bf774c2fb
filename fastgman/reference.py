"""The textbook step: plain modules, autograd and torch.optim.Adam. The engine is checked against it."""

from itertools import chain

import torch
from torch import Tensor, nn

from .data.batches import Draws, Pass
from .data.feeds import Feed
from .method.autograd_pass import run_discriminators
from .models.conditioning import network_inputs
from .models.networks import Networks, copy_of, forward_with_masks
from .models.spec import RunSpec
from .models.state import (
    ADAM_MEAN,
    ADAM_SQUARE,
    AVERAGE,
    DRAWN,
    RAW_LAM,
    STEP,
    Batch,
    State,
    booster_state,
    copied,
    copy_into,
    is_head,
    tensors_of,
    weights_of,
)
from .ops import Ops


class Reference:
    def __init__(self, spec: RunSpec, feed: Feed, state: State, dtype: torch.dtype) -> None:
        self._spec, self._config = spec, spec.config
        self._draws = Draws(spec, feed, Ops())
        self._networks = copy_of(Networks(spec), feed.device, dtype)
        self._raw_lam = torch.zeros((), dtype=dtype, device=feed.device, requires_grad=True)
        self._step_spec = spec.new_step(self._raw_lam)
        self._steps_done = torch.tensor(0, device=feed.device)
        self._weights = weights_of(self._networks) | {RAW_LAM: self._raw_lam}
        self._average = {name: w.detach().clone() for name, w in self._weights.items() if AVERAGE + name in state}

        generator, critics = weights_of(self._networks.generator), weights_of(self._networks.discriminators)
        self._generator_weights, self._critic_weights = [*generator.values(), self._raw_lam], list(critics.values())
        heads = [weight for name, weight in critics.items() if is_head(name)]
        bodies = [weight for name, weight in critics.items() if not is_head(name)]
        steps = int(state[STEP])
        self._generator_adam = self._adam([list(generator.values()), [self._raw_lam]], steps)
        self._critic_adam = self._adam([bodies, heads], steps * spec.config.critic_steps)
        copy_into(self._tensors(), state)

    def step(self, given: Batch = DRAWN) -> None:
        self._follow_schedule()
        config, draws = self._config, self._draws
        game, penalty = self._step_spec.game, self._step_spec.penalty
        for critic_step in range(config.critic_steps):
            update = self._steps_done * config.critic_steps + critic_step
            batch = draws.batch(update, given, critic_step)
            latents = batch.latents.to(self._raw_lam, copy=True)
            fake = self._networks.generator(*network_inputs(latents, batch.labels)).unflatten(0, (config.batches, -1))

            # Each discriminator ascends its own V_i less its penalty.
            r, f, penalties = self._logits_and_penalties(draws.critic_pass(update, batch, fake, penalty))
            values = game.values(r, f)
            critic_loss = game.critic_loss(r, f, values) + penalties.sum()
            critic_loss.backward(inputs=self._critic_weights, retain_graph=True)
            if config.update == "simultaneous" and critic_step == config.critic_steps - 1:
                self._update_generator(r, f, values, fake, penalties)
            self._update_critics(r, f, update + 1)
        if config.update == "alternating":
            r, f, _ = self._logits_and_penalties(draws.generator_pass(update, batch, fake))
            self._update_generator(r, f, game.values(r, f), fake, penalties)

    def _follow_schedule(self) -> None:
        self._step_spec = spec = self._step_spec.with_scheduled(self._spec.scheduled_at(int(self._steps_done)))
        generator, lam = self._generator_adam.param_groups
        bodies, heads = self._critic_adam.param_groups
        generator["lr"] = spec.generator_adam.lr
        lam["lr"] = (spec.lam_adam or spec.generator_adam).lr
        bodies["lr"] = spec.discriminator_adam.lr
        heads["lr"] = spec.discriminator_adam.lr * self._spec.head_lr_scale

    def _update_critics(self, r: Tensor, f: Tensor, number: Tensor) -> None:
        self._critic_adam.step()
        self._critic_adam.zero_grad(set_to_none=False)
        if clip := self._config.clip:
            for weight in self._critic_weights:
                weight.detach().clamp_(-clip, clip)
        if booster := self._step_spec.game.booster:
            booster.learn(r, f, number)

    def _update_generator(self, r: Tensor, f: Tensor, values: Tensor, fake: Tensor, penalties: Tensor) -> None:
        """The generator and Λ descend F - c·λ."""
        game = self._step_spec.game
        outcome = game.outcome(r, f, values, self._raw_lam)
        inputs = outcome.losses, f
        d_losses, d_logits = torch.autograd.grad(outcome.minimised, inputs, retain_graph=True, materialize_grads=True)
        self._stats = game.stats(r, f, values, outcome, d_losses, d_logits, fake, penalties).packed()
        outcome.minimised.backward(inputs=self._generator_weights)
        self._generator_adam.step()
        self._generator_adam.zero_grad(set_to_none=False)
        self._steps_done += 1
        if ema := self._config.ema:
            decay = 0.5 ** (1 / (ema * int(self._steps_done)))
            for name, average in self._average.items():
                average.lerp_(self._weights[name].detach(), 1 - decay)

    def _logits_and_penalties(self, drawn: Pass) -> tuple[Tensor, Tensor, Tensor]:
        def forward(index: int, block: int, images: Tensor) -> Tensor:
            discriminator: nn.Module = self._networks.discriminators[index]
            labels = None if drawn.labels is None else drawn.labels[index]
            if self._spec.discriminators:
                return discriminator(*network_inputs(images, labels))
            member, family = divmod(index, len(drawn.masks))  # the families take the discriminators in turn
            masks = [mask[member, block] for mask in drawn.masks[family]]
            return forward_with_masks(discriminator, images, masks, labels)

        return run_discriminators(forward, self._config.discriminators, drawn.inputs.blocks(), drawn.penalty)

    def stats(self) -> Tensor:
        return self._stats

    def state(self, prefixes: tuple[str, ...] = ("",), wait: bool = True) -> State:
        return copied(self._tensors(), prefixes, wait)

    def _adam(self, groups: list[list[Tensor]], steps: int) -> torch.optim.Adam:
        """Each step sets the groups' rates."""
        beta1, beta2 = self._config.betas
        adam = torch.optim.Adam([{"params": weights} for weights in groups], betas=(float(beta1), float(beta2)))
        for weight in chain(*groups):
            weight.grad = torch.zeros_like(weight)  # so that a weight which a step leaves unused still counts it
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[weight] = {"step": torch.tensor(float(steps)), **moments}
        return adam

    def _tensors(self) -> State:
        tensors = tensors_of(self._networks) | {RAW_LAM: self._raw_lam.detach(), STEP: self._steps_done}
        moments = {**self._generator_adam.state, **self._critic_adam.state}
        for name, weight in self._weights.items():
            tensors[ADAM_MEAN + name] = moments[weight]["exp_avg"]
            tensors[ADAM_SQUARE + name] = moments[weight]["exp_avg_sq"]
        averages = {AVERAGE + name: average for name, average in self._average.items()}
        return tensors | averages | booster_state(self._step_spec.game.booster)
