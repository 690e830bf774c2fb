"""The rivals: the same update in stock PyTorch, in every flavour that an expert would try."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastgman.architecture import Architecture
from fastgman.devices import has_bf16
from fastgman.engine.graph import capture
from fastgman.game import INITIAL_RAW_LAM
from fastgman.networks import Players

from .stock_banks import ByFamily, Grouped, Loop, Vmapped


class Flavour(NamedTuple):
    bank: str  # "loop", "grouped" or "vmap"
    bf16: bool
    channels_last: bool
    compiled: bool
    tuned: bool = True  # fused Adam, and on a GPU one CUDA graph

    @property
    def name(self) -> str:
        parts = (self.bank, "bf16" if self.bf16 else "fp32", "nhwc" if self.channels_last else "nchw")
        return "-".join(parts) + "-compiled" * self.compiled if self.tuned else "eager"


EAGER = Flavour("loop", bf16=False, channels_last=False, compiled=False, tuned=False)


# The fastest flavours on each kind of device, from `--rivals all`. Those for CUDA are a guess until a GPU has run it.
_RIVALS = {
    "cpu": ("loop-bf16-nhwc", "grouped-bf16-nhwc", "grouped-bf16-nhwc-compiled"),
    "cuda": ("grouped-bf16-nhwc", "grouped-bf16-nhwc-compiled", "loop-bf16-nhwc-compiled"),
}


def flavours(device: torch.device) -> dict[str, Flavour]:
    both = (False, True)
    choices = product(("loop", "grouped", "vmap"), both if has_bf16(device) else (False,), both, both)
    return {flavour.name: flavour for flavour in (EAGER, *(Flavour(*choice) for choice in choices))}


def rivals(device: torch.device) -> list[str]:
    return [name if has_bf16(device) else name.replace("bf16", "fp32") for name in _RIVALS[device.type]]


def bank_of(flavour: Flavour, workload: Architecture, discriminators: Sequence[nn.Module]) -> nn.Module:
    if flavour.bank == "loop":
        return Loop(discriminators)
    return ByFamily(Grouped if flavour.bank == "grouped" else Vmapped, discriminators, workload.families)


class Stock:
    """GMAN* with a split batch, from the same first weights as ours."""

    def __init__(self, workload: Architecture, data: Tensor, flavour: Flavour, device: torch.device) -> None:
        self.config, self.flavour, self.data = workload.config, flavour, data.to(device)
        players = Players(workload)
        layout = torch.channels_last if flavour.channels_last else torch.contiguous_format
        self.generator = players.generator.to(device, memory_format=layout)
        self.bank = bank_of(flavour, workload, players.discriminators).to(device, memory_format=layout)
        self.raw_lam = torch.tensor(INITIAL_RAW_LAM, device=device, requires_grad=True)
        self.generator_weights = list(self.generator.parameters())
        self.average = [weight.detach().clone() for weight in self.generator_weights]
        self._captures = flavour.tuned and device.type == "cuda"
        self.adam = torch.optim.Adam(
            [*self.generator_weights, *self.bank.parameters(), self.raw_lam], self.config.lr, self.config.betas,
            fused=flavour.tuned or None, capturable=self._captures,
        )  # fmt: skip
        self._generate = self.generator
        if flavour.compiled:
            torch.compiler.reset()  # each rival gets its own compilation, not a share of the recompile limit
            self._generate = torch.compile(self.generator, dynamic=False, fullgraph=True)
            self._gradients = torch.compile(self._gradients, dynamic=False, fullgraph=True)
        self._replay = None

    def step(self) -> None:
        if self._captures and self._replay is None:
            self._replay = capture(self._draw_and_update)
        (self._replay or self._draw_and_update)()

    def _draw_and_update(self) -> None:
        count, device = self.config.images_per_step, self.data.device
        real = self.data[torch.randint(len(self.data), (count,), device=device)] / 127.5 - 1
        self.update(real, torch.empty(count, self.config.latent_dim, device=device).uniform_(-1, 1))

    def update(self, real: Tensor, latents: Tensor) -> None:
        self.adam.zero_grad()
        with self._autocast():
            fake = self._generate(latents)
        if self.flavour.compiled:
            weights = dict(self.bank.named_parameters())
            with torch.no_grad():
                gradients, self.raw_lam.grad, fake_gradient = self._gradients(weights, self.raw_lam, real, fake)
            for name, weight in weights.items():
                # Fused Adam needs a gradient with its weight's strides.
                same = gradients[name].stride() == weight.stride()
                weight.grad = gradients[name] if same else torch.empty_like(weight).copy_(gradients[name])
            fake.backward(fake_gradient)
        else:
            own_loss, generator_loss = self._losses(self.bank, self.raw_lam, real, fake)
            own_loss.backward(inputs=list(self.bank.parameters()), retain_graph=True)
            generator_loss.backward(inputs=[*self.generator_weights, self.raw_lam])
        self.adam.step()
        if self.config.ema:
            with torch.no_grad():
                torch._foreach_lerp_(self.average, self.generator_weights, 0.01)

    def _losses(self, bank: nn.Module, raw_lam: Tensor, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
        """Real and fake pass separately, so that the generator's backward pass skips the real images."""
        config = self.config
        with self._autocast():
            logits = [bank(images.unflatten(0, (config.discriminators, -1))) for images in (real, fake)]
        d_real, d_fake = (config.epsilon + (1 - 2 * config.epsilon) * each.float().sigmoid() for each in logits)
        values = d_real.log().mean(1) + (1 - d_fake).log().mean(1)
        lam = nn.functional.softplus(raw_lam)
        return -values.sum(), (torch.softmax(lam * values, 0) * values).sum() - config.lam_reward * lam

    def _gradients(self, weights: dict[str, Tensor], raw_lam: Tensor, real: Tensor, fake: Tensor) -> tuple:
        """Both backward passes in one traceable function. A compiled module would compute every gradient in each."""

        def losses(weights: dict[str, Tensor], raw_lam: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
            return self._losses(lambda x: torch.func.functional_call(self.bank, weights, x), raw_lam, real, fake)

        _, pull_back = torch.func.vjp(losses, weights, raw_lam, fake)
        one, zero = torch.ones_like(raw_lam), torch.zeros_like(raw_lam)
        return pull_back((one, zero))[0], *pull_back((zero, one))[1:]

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.data.device.type, torch.bfloat16, self.flavour.bf16, cache_enabled=False)
