"""The fused step. It is the same on every device, and never waits for one."""

import torch
from torch import Tensor

from ..architecture import Architecture
from ..draws import Draws
from ..game import Stats, play
from ..ops import Ops
from ..state import RAW_LAM, STEP, State, copied, copy_into
from .bank import Bank
from .flat import FlatWeights
from .generator import Generator
from .graph import Graphs


class Engine:
    def __init__(self, architecture: Architecture, data: Tensor, state: State, dtype: torch.dtype, ops: Ops) -> None:
        self._config, self._ops = architecture.config, ops
        self._draws = Draws(architecture, data, ops)
        self._flat = flat = FlatWeights(data.device, dtype)
        self._generator = Generator(architecture, flat, ops)
        averaged = flat.size if self._config.ema else 0
        self._raw_lam = flat.reserve([RAW_LAM], ())
        self._bank = Bank(architecture, flat, ops)
        flat.allocate(averaged)
        self._steps_done = torch.tensor(0, device=data.device)
        self._stats = flat.zeros(2 * self._config.discriminators + 2)

        self._shapes = {name: tensor.shape for name, tensor in state.items()}
        copy_into(self._tensors(), state)
        flat.rounded.copy_(flat.weights[: len(flat.rounded)])
        running = self._generator.running_statistics().values()
        carried = [flat.weights, flat.mean, flat.square, flat.rounded, flat.average, self._steps_done, *running]
        self._graphs = Graphs(data.device, carried)

    def step(self, real: Tensor | None = None, latents: Tensor | None = None) -> None:
        self._graphs.run(self._step, real, latents)

    def stats(self) -> Stats:
        count = self._config.discriminators
        values, losses, (aggregate, lam) = self._stats.clone().split([count, count, 2])  # a replay overwrites _stats
        return Stats(values, losses, aggregate, lam)

    def state(self) -> State:
        return {name: tensor.view(self._shapes[name]) for name, tensor in copied(self._tensors()).items()}

    def _tensors(self) -> State:
        return self._flat.named_views() | self._generator.running_statistics() | {STEP: self._steps_done}

    def _step(self, real: Tensor | None, latents: Tensor | None) -> None:
        config, draws, flat, step = self._config, self._draws, self._flat, self._steps_done
        real = draws.real(step) if real is None else real
        latents = draws.latents(step) if latents is None else latents

        fake = self._generator.forward(latents)
        logits = self._bank.forward(real, fake, draws.masks(step))
        s, g = self._head(logits)
        self._generator.backward(self._bank.backward(s, g))

        step.add_(1)
        self._ops.adam(
            flat.weights, flat.gradients, flat.mean, flat.square, flat.rounded, flat.average,
            step, config.lr, config.betas, config.ema,
        )  # fmt: skip

    @torch.enable_grad()
    def _head(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [N, 2B] -> s = -∂V_i/∂logit [N, 2B] and g = ∂F/∂(fake logit) [N, B].

        Also writes the stats and Λ's gradient. Autograd runs over these few numbers alone, so any objective in the
        table works here as it stands.
        """
        real, fake = (half.requires_grad_() for half in logits.detach().chunk(2, dim=1))
        raw_lam = self._raw_lam.weight[0].detach().requires_grad_()
        stats, generator_loss = play(self._config, real, fake, raw_lam, self._ops.log_loss, self._ops.soft_mean)
        s = torch.autograd.grad(-stats.values.sum(), (real, fake), retain_graph=True)
        g, lam_gradient = torch.autograd.grad(generator_loss, (fake, raw_lam), materialize_grads=True)
        self._raw_lam.gradient.copy_(lam_gradient.detach())
        torch.cat([tensor.detach().flatten() for tensor in stats], out=self._stats)
        return torch.cat(s, dim=1), g
