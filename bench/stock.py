"""The rivals: the same update in stock PyTorch, written as an expert would."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fastgman.engine.graph import capture
from fastgman.method.augmentation import SHIFT_DIVISOR
from fastgman.models.networks import Networks
from fastgman.models.spec import RunSpec

from .flavours import Flavour
from .stock_banks import ByFamily, Grouped, Loop, Streams, Vmapped

Batch = tuple[Tensor, Tensor, Tensor | None]  # real images, latents, and where each mixed image lies
Weights = dict[str, Tensor]
Critics = Callable[[Tensor], Tensor]


class Stock:
    """What the rivals share: networks with our first weights, optimisers, drawing batches, and capture."""

    def __init__(self, workload: RunSpec, data: Tensor, flavour: Flavour, device: torch.device) -> None:
        self.config, self.flavour, self.data = workload.config, flavour, data.to(device)
        self._penalty, networks = workload.penalty, Networks(workload)
        bank = _bank(flavour.bank, networks.discriminators, workload, device)
        layout = torch.channels_last if flavour.channels_last else torch.contiguous_format
        self.generator, self.bank = (network.to(device, memory_format=layout) for network in (networks.generator, bank))
        self.raw_lam = torch.tensor(workload.initial_raw_lam, device=device, requires_grad=True)
        self._generator_weights, self._weights = list(self.generator.parameters()), dict(self.bank.named_parameters())
        self._average = [weight.detach().clone() for weight in self._generator_weights]
        self._captures, self._replay = flavour.tuned and device.type == "cuda", None
        adam = partial(
            torch.optim.Adam,
            betas=self.config.betas,
            fused=flavour.tuned or None,
            capturable=self._captures,
        )
        self._generator_adam, self._critic_adam = (
            adam([*self._generator_weights, self.raw_lam], self.config.lr),
            adam(self._weights.values(), workload.discriminator_adam.lr),
        )
        # How far a translation may move an image, along each axis.
        self.reach = torch.tensor([side // SHIFT_DIVISOR for side in workload.size], device=device)
        self._generate, self._shown = self._compiled(self.generator), self._compiled(self._shown)
        # Streams compile each discriminator. The other banks compile both backward passes with the forward one.
        self._traced = flavour.compiled and not isinstance(bank, Streams)
        if isinstance(bank, Streams):
            self._plain_pass, self._sloped_pass = self._compiled(self._plain_pass), self._compiled(self._sloped_pass)

    def step(self) -> None:
        if self._captures and self._replay is None:
            self._replay = capture(self._draw_and_update)
        (self._replay or self._draw_and_update)()

    def warm_up(self) -> None:
        """Compile whatever a step needs, and capture nothing."""
        self._draw_and_update()

    def update(self, batches: Sequence[Batch]) -> None:
        """One step, with a batch for each critic step."""
        raise NotImplementedError

    def _draw_and_update(self) -> None:
        count, device = self.config.images_per_step, self.data.device

        def draw() -> Batch:
            real = self.data[torch.randint(len(self.data), (count,), device=device)] / 127.5 - 1
            latents = torch.empty(count, self.config.latent_dim, device=device).uniform_(-1, 1)
            return real, latents, torch.rand(count, 1, 1, 1, device=device) if self.config.penalty == "gp" else None

        self.update([draw() for _ in range(self.config.critic_steps)])

    def _compiled(self, function: Callable) -> Callable:
        return torch.compile(function, dynamic=False, fullgraph=True) if self.flavour.compiled else function

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.data.device.type, torch.bfloat16, self.flavour.bf16, cache_enabled=False)

    def _shown(self, images: Tensor) -> Tensor:
        """[M, C, H, W] -> [N, B, C, H, W], as the discriminators see them."""
        count = self.config.discriminators
        images = images.unflatten(0, (self.config.batches, -1)).expand(count, -1, -1, -1, -1)
        return translated(images, self.reach) if self.config.augment else images

    def _plain_pass(self, critics: Critics, images: Tensor) -> tuple[Tensor]:
        with self._autocast():
            return (critics(images).float(),)

    def _sloped_pass(self, critics: Critics, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the squared norm of each one's gradient. torch.compile takes no double backward pass."""

        def logits_of(x: Tensor) -> Tensor:
            with self._autocast():
                return critics(x).float()

        logits, pull_back = torch.func.vjp(logits_of, images)
        return logits, pull_back(torch.ones_like(logits))[0].square().sum((-3, -2, -1))

    def _passes(self, critics: Critics, *passes: tuple[Callable, Tensor]) -> list[tuple[Tensor, ...]]:
        if isinstance(critics, Streams):
            return critics.side_by_side(passes)
        return [run(critics, images) for run, images in passes]

    def _with(self, weights: Weights) -> Critics:
        return partial(torch.func.functional_call, self.bank, weights)

    def _generator_loss(self, values: Tensor, raw_lam: Tensor) -> Tensor:
        lam = nn.functional.softplus(raw_lam)
        return (torch.softmax(lam * values, 0) * values).sum() - self.config.lam_reward * lam

    def _take(self, gradients: Weights) -> None:
        for name, weight in self._weights.items():
            same = gradients[name].stride() == weight.stride()  # fused Adam needs the weight's strides
            weight.grad = gradients[name] if same else torch.empty_like(weight).copy_(gradients[name])

    def _step_generator(self) -> None:
        self._generator_adam.step()
        if self.config.ema:
            with torch.no_grad():
                torch._foreach_lerp_(self._average, self._generator_weights, 0.01)


class GmanStar(Stock):
    """Minimax with simultaneous updates, the R1 penalty or none, and translation or none."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self._gradients = self._compiled(self._gradients)

    def update(self, batches: Sequence[Batch]) -> None:
        ((real, latents, _),) = batches
        self._generator_adam.zero_grad()
        self._critic_adam.zero_grad()
        with self._autocast():
            fake = self._generate(latents)
        real, fake = self._shown(real), self._shown(fake)
        if self._traced:
            with torch.no_grad():
                gradients, self.raw_lam.grad, fake_gradient = self._gradients(self._weights, self.raw_lam, real, fake)
            self._take(gradients)
            fake.backward(fake_gradient)
        else:
            own_loss, generator_loss = self._losses(self.bank, self.raw_lam, real, fake)
            own_loss.backward(inputs=list(self._weights.values()), retain_graph=True)
            generator_loss.backward(inputs=[*self._generator_weights, self.raw_lam])
        self._critic_adam.step()
        self._step_generator()

    def _losses(self, critics: Critics, raw_lam: Tensor, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
        """Real and fake pass separately, so that the generator's backward pass skips the real images."""
        config, penalty = self.config, 0.0
        real_pass = self._sloped_pass if config.penalty else self._plain_pass
        (real_logits, *squares), (fake_logits,) = self._passes(critics, (real_pass, real), (self._plain_pass, fake))
        if config.penalty:
            penalty = self._penalty.of(squares[0][:, None]).sum()
        d_real, d_fake = (config.epsilon + (1 - 2 * config.epsilon) * x.sigmoid() for x in (real_logits, fake_logits))
        values = d_real.log().mean(1) + (1 - d_fake).log().mean(1)
        return penalty - values.sum(), self._generator_loss(values, raw_lam)

    def _gradients(self, weights: Weights, raw_lam: Tensor, real: Tensor, fake: Tensor) -> tuple:
        """Both backward passes in one traceable function. A compiled module would compute every gradient in each."""
        _, pull_back = torch.func.vjp(
            lambda w, lam, x: self._losses(self._with(w), lam, real, x), weights, raw_lam, fake
        )
        one, zero = torch.ones_like(raw_lam), torch.zeros_like(raw_lam)
        return pull_back((one, zero))[0], *pull_back((zero, one))[1:]


class WassersteinGp(Stock):
    """Alternating updates, with the gradient penalty on mixed images."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self._critic_gradients = self._compiled(self._critic_gradients)
        self._fake_gradients = self._compiled(self._fake_gradients)

    def update(self, batches: Sequence[Batch]) -> None:
        for turn, (real, latents, shares) in enumerate(batches, 1):
            with self._autocast(), torch.set_grad_enabled(turn == len(batches)):
                fake = self._generate(latents)
            mixed = torch.lerp(real, fake.detach().float(), shares)
            real, fake, mixed = map(self._shown, (real, fake, mixed))
            self._critic_adam.zero_grad()
            if self._traced:
                with torch.no_grad():
                    self._take(self._critic_gradients(self._weights, real, fake.detach(), mixed))
            else:
                self._critic_loss(self.bank, real, fake.detach(), mixed).backward(inputs=list(self._weights.values()))
            self._critic_adam.step()
        self._generator_adam.zero_grad()
        if self._traced:
            with torch.no_grad():
                self.raw_lam.grad, fake_gradient = self._fake_gradients(self.raw_lam, fake.detach(), real)
            fake.backward(fake_gradient)
        else:
            # A compiled module would otherwise compute its weights' gradients too.
            self.bank.requires_grad_(False)
            self._loss(self.raw_lam, fake, real).backward()
            self.bank.requires_grad_(True)
        self._step_generator()

    def _critic_loss(self, critics: Critics, real: Tensor, fake: Tensor, mixed: Tensor) -> Tensor:
        passes = (self._plain_pass, real), (self._plain_pass, fake), (self._sloped_pass, mixed)
        (real_logits,), (fake_logits,), (_, squares) = self._passes(critics, *passes)
        penalties = (squares.sqrt() - 1).square().mean(1)
        return (self.config.penalty_weight * penalties - real_logits.mean(1) + fake_logits.mean(1)).sum()

    def _loss(self, raw_lam: Tensor, fake: Tensor, real: Tensor) -> Tensor:
        (real_logits,), (fake_logits,) = self._passes(self.bank, (self._plain_pass, real), (self._plain_pass, fake))
        return self._generator_loss(real_logits.mean(1) - fake_logits.mean(1), raw_lam)

    def _critic_gradients(self, weights: Weights, real: Tensor, fake: Tensor, mixed: Tensor) -> Weights:
        return torch.func.grad(lambda w: self._critic_loss(self._with(w), real, fake, mixed))(weights)

    def _fake_gradients(self, raw_lam: Tensor, fake: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        return torch.func.grad(self._loss, argnums=(0, 1))(raw_lam, fake, real)


def _bank(kind: str, discriminators: Sequence[nn.Module], workload: RunSpec, device: torch.device) -> nn.Module:
    if stacked := {"grouped": Grouped, "vmap": Vmapped}.get(kind):
        return ByFamily(stacked, discriminators, workload.families)
    return Streams(discriminators, device) if kind == "streams" else Loop(discriminators)


def translated(images: Tensor, reach: Tensor) -> Tensor:
    """Move each of [N, B, C, H, W] by up to `reach` [2] pixels, and fill the gap with zeros."""
    height, width = images.shape[-2:]
    shifts = (torch.rand(*images.shape[:2], 1, 1, 1, 2, device=images.device) * (2 * reach + 1)).long() - reach
    rows = torch.arange(height, device=images.device)[:, None] + shifts[..., 0]
    columns = torch.arange(width, device=images.device) + shifts[..., 1]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    sources = (rows % height * width + columns % width).expand(images.shape)
    return images.flatten(-2).gather(-1, sources.flatten(-2)).view(images.shape) * inside


def rival(workload: RunSpec, data: Tensor, flavour: Flavour, device: torch.device) -> Stock:
    return (WassersteinGp if workload.config.penalty == "gp" else GmanStar)(workload, data, flavour, device)
