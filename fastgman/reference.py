"""The textbook step: plain modules, autograd and torch.optim.Adam. The engine is checked against it."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .architecture import Architecture
from .draws import Draws
from .game import Stats, play
from .networks import Players
from .ops import Ops
from .state import ADAM_MEAN, ADAM_SQUARE, AVERAGE, RAW_LAM, STEP, State, copied, copy_into, tensors_of


class Reference:
    def __init__(self, architecture: Architecture, data: Tensor, state: State, dtype: torch.dtype) -> None:
        self._config, self._families = architecture.config, architecture.families
        self._draws = Draws(architecture, data, Ops())
        self._players = Players(architecture).to(data.device, dtype)
        self._raw_lam = torch.zeros((), dtype=dtype, device=data.device, requires_grad=True)
        self._steps_done = torch.tensor(0, device=data.device)
        self._weights = {**dict(self._players.named_parameters()), RAW_LAM: self._raw_lam}
        self._average = {name: w.detach().clone() for name, w in self._weights.items() if AVERAGE + name in state}
        # Adam treats each weight apart, so one optimiser is the same as one for each player.
        beta1, beta2 = self._config.betas
        self._adam = torch.optim.Adam(self._weights.values(), self._config.lr, (float(beta1), float(beta2)))
        for weight in self._weights.values():
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[weight] = {"step": state[STEP].float(), **moments}
        copy_into(self._tensors(), state)

    def step(self, real: Tensor | None = None, latents: Tensor | None = None) -> None:
        config, generator, discriminators = self._config, self._players.generator, self._players.discriminators
        real = self._draws.real(self._steps_done) if real is None else real
        latents = self._draws.latents(self._steps_done) if latents is None else latents
        masks = self._draws.masks(self._steps_done)

        fake = generator(latents.to(self._raw_lam))
        verdicts = []
        for i, discriminator in enumerate(discriminators):
            own = slice(i * config.batch_size, (i + 1) * config.batch_size) if config.split_batch else slice(None)
            images = torch.cat([real[own].to(fake), fake[own]])
            verdicts.append(_judge(discriminator, images, self._masks_of(i, masks)))
        real_logits, fake_logits = torch.stack(verdicts).chunk(2, dim=1)
        stats, generator_loss = play(config, real_logits, fake_logits, self._raw_lam)

        # Each discriminator ascends its own V_i, while the generator and Λ descend F - c·λ.
        self._adam.zero_grad()
        (-stats.values.sum()).backward(inputs=list(discriminators.parameters()), retain_graph=True)
        generator_loss.backward(inputs=[*generator.parameters(), self._raw_lam])
        self._adam.step()

        self._steps_done += 1
        if config.ema:
            decay = 0.5 ** (1 / (config.ema * int(self._steps_done)))
            for name, average in self._average.items():
                average.lerp_(self._weights[name].detach(), 1 - decay)
        self._stats = Stats(*(tensor.detach() for tensor in stats))

    def stats(self) -> Stats:
        return self._stats

    def state(self) -> State:
        return copied(self._tensors())

    def _tensors(self) -> State:
        tensors = tensors_of(self._players) | {RAW_LAM: self._raw_lam.detach(), STEP: self._steps_done}
        for name, weight in self._weights.items():
            tensors[ADAM_MEAN + name] = self._adam.state[weight]["exp_avg"]
            tensors[ADAM_SQUARE + name] = self._adam.state[weight]["exp_avg_sq"]
        return tensors | {AVERAGE + name: average for name, average in self._average.items()}

    def _masks_of(self, index: int, masks: list[list[Tensor]]) -> Iterator[Tensor]:
        place, family = divmod(index, len(self._families))
        return (mask[place].permute(0, 3, 1, 2) for mask in masks[family])


def _judge(discriminator: nn.Module, images: Tensor, masks: Iterator[Tensor]) -> Tensor:
    """The discriminator's forward pass, with the step's dropout masks in place of its own."""
    x = images
    for layer in discriminator.children():
        x = x * next(masks) / (1 - layer.p) if isinstance(layer, nn.Dropout) else layer(x)
    return x
