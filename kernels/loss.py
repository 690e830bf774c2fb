"""The game in one launch: values, the aggregate, s, g, Λ's gradient and the stats. Its twin is ops.losses.head."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from ..config.settings import MEANS
from ..method.game import NADIR_MARGIN, NADIR_SLACK, Game
from ..ops import NoKernelError
from ..ops.losses import GeneratorsSide
from .launching import block_size, dense, grouped, in_memory_order, launch, wait_for_previous_kernel
from .log_loss import log_d, log_d_slope, squashing
from .reductions import column_sums, counters_for, is_last_program, new_partials
from .scalar_math import log_sigmoid, one_less_exp, sigmoid
from .soft_mean import soft_mean_of

_OBJECTIVES = (
    "minimax", "nonsaturating", "wasserstein", "hinge", "least-squares", "kl", "reverse-kl", "pearson", "hellinger"
)  # fmt: skip
_SLACK, _MARGIN = tl.constexpr(NADIR_SLACK), tl.constexpr(NADIR_MARGIN)
_LOGITS, _SAMPLES = 1024, tl.constexpr(4096)  # at a time, in one program


@dataclass(frozen=True)
class _Rules:
    objective: str
    aggregate: str
    learns: bool
    count: int  # N
    batch: int
    rows: int  # of a tile of logits
    columns: int


@triton.jit
def _terms(r: tl.tensor, f: tl.tensor, squash: tl.tuple, RULES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each pair of logits: its term of V with the derivatives by r and f, and its term of L with that by f."""
    OBJECTIVE: tl.constexpr = RULES.objective
    one = tl.full(r.shape, 1.0, tl.float32)
    if OBJECTIVE == "minimax" or OBJECTIVE == "nonsaturating":
        v, by_r, by_f = log_d(r, squash) + log_d(-f, squash), log_d_slope(r, squash), -log_d_slope(-f, squash)
    elif OBJECTIVE == "wasserstein":
        v, by_r, by_f = r - f, one, -one
    elif OBJECTIVE == "hinge":
        v = -tl.where(r > 1.0, 0.0, 1.0 - r) - tl.where(f < -1.0, 0.0, 1.0 + f)
        by_r, by_f = tl.where(r < 1.0, one, 0.0), tl.where(f > -1.0, -one, 0.0)
    elif OBJECTIVE == "least-squares":
        v, by_r, by_f = -(r - 1.0) * (r - 1.0) - f * f, 2.0 - 2.0 * r, -2.0 * f
    elif OBJECTIVE == "kl":
        v, by_r, by_f = r - tl.exp(f - 1.0), one, -tl.exp(f - 1.0)
    elif OBJECTIVE == "reverse-kl":
        v, by_r, by_f = 1.0 - f - tl.exp(-r), tl.exp(-r), -one
    elif OBJECTIVE == "pearson":
        v, by_r, by_f = r - f * f / 4.0 - f, one, -f / 2.0 - 1.0
    else:
        v, by_r, by_f = one_less_exp(-r) + one_less_exp(f), tl.exp(-r), -tl.exp(f)

    if OBJECTIVE == "nonsaturating":
        loss, pull = -log_d(f, squash), -log_d_slope(f, squash)
    elif OBJECTIVE == "hinge":
        loss, pull = -f, -one
    elif OBJECTIVE == "least-squares":
        loss, pull = (f - 1.0) * (f - 1.0), 2.0 * f - 2.0
    else:
        loss, pull = v, by_f
    return v, by_r, by_f, loss, pull


@triton.jit
def _logits(real: tl.tuple, fake: tl.tuple, first: tl.tensor, RULES: tl.constexpr) -> tuple[tl.tensor, ...]:
    rows, columns = tl.arange(0, RULES.rows)[:, None], first + tl.arange(0, RULES.columns)[None, :]
    inside = (rows < RULES.count) & (columns < RULES.batch)
    r, f = (
        tl.load(real[0] + rows * real[1] + columns, inside, 0.0),
        tl.load(fake[0] + rows * fake[1] + columns, inside, 0.0),
    )
    return r, f, rows, columns, inside


@triton.jit
def _aggregate(losses: tl.tensor, lam: tl.tensor, RULES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """F, its derivatives by the losses and by λ, and each discriminator's share."""
    inside = tl.arange(0, RULES.rows) < RULES.count
    largest = tl.max(tl.where(inside, losses, float("-inf")))
    if RULES.aggregate == "max":
        ties = tl.where(inside & (losses == largest), 1.0, 0.0)
        shares = ties / tl.sum(ties)
        aggregate, by_losses, by_lam = largest, shares, 0.0
    elif RULES.aggregate == "hypervolume":
        gaps = tl.where(inside, _SLACK * largest + _MARGIN - losses, 1.0)
        by_losses = tl.where(inside, 1.0 / gaps, 0.0)
        aggregate, by_lam, shares = -tl.sum(tl.log(gaps)), 0.0, by_losses / tl.sum(by_losses)
    else:
        KIND: tl.constexpr = RULES.aggregate
        aggregate, by_losses, by_lam, shares = soft_mean_of(losses, inside, lam, KIND)
    return aggregate, by_losses, by_lam, shares


@triton.jit
def _play(
    real: tl.tuple,
    fake: tl.tuple,
    s: tl.tensor,
    side: tl.tuple,
    squash: tl.tuple,
    lam: tl.tensor,
    reward: tl.tensor,
    RULES: tl.constexpr,
) -> None:
    each = tl.arange(0, RULES.rows)
    values, losses = tl.zeros(each.shape, tl.float32), tl.zeros(each.shape, tl.float32)
    for first in range(0, RULES.batch, RULES.columns):
        r, f, rows, columns, inside = _logits(real, fake, first, RULES)
        v, by_r, by_f, loss, pull = _terms(r, f, squash, RULES)
        values += tl.sum(tl.where(inside, v, 0.0), 1)
        losses += tl.sum(tl.where(inside, loss, 0.0), 1)
        if s is not None:
            tl.store(s + 2 * rows * RULES.batch + columns, -by_r / RULES.batch, inside)
            tl.store(s + (2 * rows + 1) * RULES.batch + columns, -by_f / RULES.batch, inside)
    if side is not None:
        raw_lam, g, lam_gradient, stats = tl.load(side[0]), side[2], side[3], side[4]
        if RULES.learns:
            lam = -log_sigmoid(-raw_lam)
        aggregate, by_losses, by_lam, shares = _aggregate(losses / RULES.batch, lam, RULES)
        tl.store(lam_gradient, (by_lam - reward) * sigmoid(raw_lam) if RULES.learns else 0.0)
        signal = tl.zeros_like(values)
        for first in range(0, RULES.batch, RULES.columns):
            r, f, rows, columns, inside = _logits(real, fake, first, RULES)
            v, by_r, by_f, loss, pull = _terms(r, f, squash, RULES)
            pull = tl.where(inside, pull * by_losses[:, None] / RULES.batch, 0.0)
            tl.store(g + rows * RULES.batch + columns, pull, inside)
            signal += tl.sum(tl.abs(pull), 1)
        # In the order of game.Stats.
        tl.store(stats + each, values / RULES.batch, each < RULES.count)
        tl.store(stats + RULES.count + each, losses / RULES.batch, each < RULES.count)
        tl.store(stats + 2 * RULES.count, aggregate)
        tl.store(stats + 2 * RULES.count + 1, lam)
        tl.store(stats + 2 * RULES.count + 2 + each, shares, each < RULES.count)
        tl.store(stats + 3 * RULES.count + 2, tl.sum(signal))


@triton.jit
def loss_kernel(
    real: tl.tuple, fake: tl.tuple, s: tl.tensor, side: tl.tuple, scratch: tl.tuple, squash: tl.tuple, lam: tl.float32,
    reward: tl.float32, RULES: tl.constexpr, SAMPLES: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    if tl.program_id(0) == 0:
        _play(real, fake, s, side, squash, lam, reward, RULES)
    elif side is not None:  # the other programs find the samples' mean
        part = tl.program_id(0) - 1
        places = part * _SAMPLES + tl.arange(0, _SAMPLES)
        tl.store(scratch[0] + part, tl.sum(tl.load(side[1] + places, places < SAMPLES, 0.0)))
        if is_last_program(scratch[1], PARTS):
            total = tl.sum(column_sums(scratch[0], tl.arange(0, 1), PARTS, 1))
            tl.store(side[4] + 3 * RULES.count + 3, total / SAMPLES)


def loss(game: Game, real: Tensor, fake: Tensor, s: Tensor | None, side: GeneratorsSide | None) -> None:
    config, (count, batch) = game.config, real.shape
    if config.boosts or config.objective not in _OBJECTIVES or count > _LOGITS:
        raise NoKernelError(
            f"it has no boosting, only the objectives that it lists, and up to {_LOGITS} discriminators"
        )
    rows = triton.next_power_of_2(count)
    rules = _Rules(
        config.objective, config.aggregate, config.learns_lam, count, batch, rows, block_size(batch, 1, _LOGITS // rows)
    )
    lam = float(config.lam) if config.aggregate in MEANS and not config.learns_lam else 0.0
    tensors, scratch, samples, parts = None, None, 0, 0
    if side is not None:  # a sum can take the samples in the order of their memory
        ordered = in_memory_order(side.samples)
        tensors, samples = tuple(map(dense, side._replace(samples=ordered.contiguous()))), ordered.numel()
        parts = triton.cdiv(samples, _SAMPLES.value)
        scratch = new_partials(real, parts), counters_for(side.stats)
    launch(loss_kernel, (1 + parts,), real)(
        grouped(real), grouped(fake), None if s is None else dense(s), tensors, scratch, squashing(config.epsilon), lam,
        float(config.lam_reward), rules, samples, parts,
    )  # fmt: skip
