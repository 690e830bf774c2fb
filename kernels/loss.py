"""The game in one launch: both players' derivatives by the logits, and the stats. Its twin is ops.losses.loss."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..method.game import Game
from ..method.stats import Stats
from ..ops import NoKernelError
from ..ops.losses import GeneratorSide
from ..utils.torch_internals import foreach_copy_
from .aggregates import AGGREGATES, SUM, aggregate_of
from .launching import block_size, dense, grouped, in_memory_order, launch, wait_for_previous_kernel
from .log_loss import squashing
from .objectives import OBJECTIVES, objective_terms
from .reductions import column_sums, counters_for, is_last_program, new_partials
from .scalar_math import log_sigmoid, sigmoid
from .settings import setting_args, setting_value

_BLOCK_LOGITS = 1024
_BLOCK_SAMPLES = tl.constexpr(4096)


@dataclass(frozen=True)
class _Rules:
    objective: str
    aggregate: str
    learns_lam: bool
    boundary: float | None
    count: int  # N
    batch: int
    block_m: int  # A tile of logits holds every discriminator, and some of the images.
    block_n: int


@triton.jit
def _load_logits(real: tl.tuple, fake: tl.tuple, start: tl.tensor, RULES: tl.constexpr) -> tuple[tl.tensor, ...]:
    rows = tl.arange(0, RULES.block_m)[:, None]
    columns = start + tl.arange(0, RULES.block_n)[None, :]
    mask = (rows < RULES.count) & (columns < RULES.batch)
    r = tl.load(real[0] + rows * real[1] + columns, mask=mask, other=0.0)
    f = tl.load(fake[0] + rows * fake[1] + columns, mask=mask, other=0.0)
    return r, f, rows, columns, mask


@triton.jit
def _sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0.0, 1.0, 0.0) - tl.where(x < 0.0, 1.0, 0.0)


@triton.jit
def _store_mean(samples: tl.tensor, out: tl.tensor, scratch: tl.tuple, SAMPLES: tl.constexpr) -> None:
    """The work of every program but the first."""
    PARTS: tl.constexpr = (SAMPLES + _BLOCK_SAMPLES - 1) // _BLOCK_SAMPLES
    partials, counter = scratch
    part = tl.program_id(0) - 1
    offsets = part * _BLOCK_SAMPLES + tl.arange(0, _BLOCK_SAMPLES)
    tl.store(partials + part, tl.sum(tl.load(samples + offsets, mask=offsets < SAMPLES, other=0.0)))
    if is_last_program(counter, PARTS):
        tl.store(out, tl.sum(column_sums(partials, tl.arange(0, 1), PARTS, 1)) / SAMPLES)


@triton.jit
def loss_kernel(
    real: tl.tuple,
    fake: tl.tuple,
    d_logits_critic: tl.tensor,
    raw_lam: tl.tensor,
    samples: tl.tensor,
    d_logits: tl.tensor,
    d_raw_lam: tl.tensor,
    values: tl.tensor,
    losses: tl.tensor,
    aggregate: tl.tensor,
    lam: tl.tensor,
    weights: tl.tensor,
    signal: tl.tensor,
    fake_mean: tl.tensor,
    real_logits: tl.tensor,
    fake_logits: tl.tensor,
    accuracy: tl.tensor,
    scratch: tl.tuple,
    squash: tl.tuple,
    fixed_lam: tl.float32,
    fixed_lam_ptr: tl.tensor,
    lam_reward: tl.float32,
    RULES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """The pointers from `raw_lam` to `accuracy` are the generator's side and its stats, or all None."""
    wait_for_previous_kernel()
    OBJECTIVE: tl.constexpr = RULES.objective
    AGGREGATE: tl.constexpr = RULES.aggregate
    BOUNDARY: tl.constexpr = RULES.boundary
    BLOCK_M: tl.constexpr = RULES.block_m
    BLOCK_N: tl.constexpr = RULES.block_n
    if tl.program_id(0) == 0:
        each = tl.arange(0, BLOCK_M)
        exists = each < RULES.count
        value_sums = tl.zeros(each.shape, tl.float32)
        loss_sums = tl.zeros(each.shape, tl.float32)
        # These two are reduced after the loop. Triton 3.6 cannot compile a loop that sums a plain load for two uses.
        real_acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        fake_acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, RULES.batch, RULES.block_n):
            r, f, rows, columns, mask = _load_logits(real, fake, start, RULES)
            value, grad_r, grad_f, loss, loss_grad = objective_terms(r, f, squash, OBJECTIVE)
            value_sums += tl.sum(tl.where(mask, value, 0.0), 1)
            loss_sums += tl.sum(tl.where(mask, loss, 0.0), 1)
            real_acc += r
            fake_acc += f
            if d_logits_critic is not None:
                real_ptr = d_logits_critic + 2 * rows * RULES.batch + columns
                tl.store(real_ptr, -grad_r / RULES.batch, mask=mask)
                tl.store(real_ptr + RULES.batch, -grad_f / RULES.batch, mask=mask)

        if d_logits is not None:
            real_sums, fake_sums = tl.sum(real_acc, 1), tl.sum(fake_acc, 1)
            raw = tl.load(raw_lam)
            sharpness = -log_sigmoid(-raw) if RULES.learns_lam else setting_value(fixed_lam, fixed_lam_ptr)
            total, grad_losses, grad_lam, shares = aggregate_of(loss_sums / RULES.batch, exists, sharpness, AGGREGATE)
            middle = ((real_sums + fake_sums) / (2 * RULES.batch))[:, None] if BOUNDARY is None else BOUNDARY
            signal_sums = tl.zeros(each.shape, tl.float32)
            leads = tl.zeros(each.shape, tl.float32)
            for start in range(0, RULES.batch, RULES.block_n):
                r, f, rows, columns, mask = _load_logits(real, fake, start, RULES)
                value, grad_r, grad_f, loss, loss_grad = objective_terms(r, f, squash, OBJECTIVE)
                grad = tl.where(mask, loss_grad * grad_losses[:, None] / RULES.batch, 0.0)
                tl.store(d_logits + rows * RULES.batch + columns, grad, mask=mask)
                signal_sums += tl.sum(tl.abs(grad), 1)
                leads += tl.sum(_sign(r - middle) - _sign(f - middle), 1)  # Outside the mask r equals f.
            tl.store(d_raw_lam, (grad_lam - lam_reward) * sigmoid(raw) if RULES.learns_lam else 0.0)
            tl.store(values + each, value_sums / RULES.batch, mask=exists)
            tl.store(losses + each, loss_sums / RULES.batch, mask=exists)
            tl.store(aggregate, total)
            tl.store(lam, sharpness)
            tl.store(weights + each, shares, mask=exists)
            tl.store(signal, tl.sum(signal_sums))
            tl.store(real_logits + each, real_sums / RULES.batch, mask=exists)
            tl.store(fake_logits + each, fake_sums / RULES.batch, mask=exists)
            tl.store(accuracy + each, 0.5 + leads / (4 * RULES.batch), mask=exists)
    elif samples is not None:
        _store_mean(samples, fake_mean, scratch, SAMPLES)


def loss(game: Game, real: Tensor, fake: Tensor, d_logits: Tensor | None, generator: GeneratorSide | None) -> None:
    count, batch = real.shape
    if game.objective.name not in OBJECTIVES or game.booster or count > _BLOCK_LOGITS:
        raise NoKernelError(f"it has no boosting, only built-in objectives, and up to {_BLOCK_LOGITS} discriminators")
    objective, aggregate = game.objective, game.aggregate.name if game.aggregate.name in AGGREGATES else SUM
    block_m = triton.next_power_of_2(count)
    block_n = block_size(batch, 1, _BLOCK_LOGITS // block_m)

    pointers = dict.fromkeys((*GeneratorSide._fields, *Stats._fields))
    samples, parts, scratch = 0, 0, None
    if generator is not None:
        pointers = generator._asdict() | generator.stats._asdict()
        pointers["samples"] = in_memory_order(generator.samples).contiguous()  # A sum can take them in any order.
        samples = generator.samples.numel()
        parts = triton.cdiv(samples, _BLOCK_SAMPLES.value)
        scratch = new_partials(real, parts), counters_for(generator.stats.fake_mean)
    del pointers["stats"], pointers["penalties"]
    launch(loss_kernel, (1 + parts,), real)(
        real=grouped(real),
        fake=grouped(fake),
        d_logits_critic=None if d_logits is None else dense(d_logits),
        **{name: None if tensor is None else dense(tensor) for name, tensor in pointers.items()},
        scratch=scratch,
        squash=squashing(game.epsilon),
        **setting_args("fixed_lam", game.lam),
        lam_reward=float(game.lam_reward),
        RULES=_Rules(objective.name, aggregate, game.learns_lam, objective.boundary, count, batch, block_m, block_n),
        SAMPLES=samples,
    )
    if generator is not None and game.aggregate.name not in AGGREGATES:
        _aggregate_by_autograd(game, generator)


def _aggregate_by_autograd(game: Game, generator: GeneratorSide) -> None:
    """Put an aggregate that the kernel lacks in the place of the sum, with autograd over the N losses alone."""
    stats = generator.stats
    losses, raw_lam = stats.losses.clone().requires_grad_(), generator.raw_lam.detach().requires_grad_()
    outcome = game.aggregated(losses, raw_lam)
    d_losses, d_raw_lam = torch.autograd.grad(outcome.minimised, (losses, raw_lam), materialize_grads=True)
    with torch.no_grad():
        signal = torch.linalg.vector_norm(generator.d_logits.mul_(d_losses[:, None]), 1)
        foreach_copy_(
            [generator.d_raw_lam, stats.aggregate, stats.weights, stats.signal],
            [d_raw_lam, outcome.aggregate, game.shares(outcome, d_losses), signal],
        )
