"""Hypothesis strategies for runs and for the ops' inputs."""

from contextlib import suppress

import torch
from hypothesis import strategies as st

from fastgman import Config, SettingError
from fastgman.config.settings import AUGMENTATIONS
from fastgman.method.aggregates import AGGREGATES, MEANS
from fastgman.method.objectives import OBJECTIVES
from fastgman.method.penalties import PENALTIES

from .common import seeded, spec_for

seeds = st.integers(0, 2**31)
kinds = st.sampled_from(MEANS)
lams = st.sampled_from([0.0, 1e-3, 1.0, 30.0, 1e3, 1e6, -1.0, -1e6]) | st.floats(0, 10, width=32)
epsilons = st.sampled_from([0.0, 1e-7, 0.01, 0.3])
SCHEDULES = {
    "lr": [(0, 1e-3), (4, 0)],
    "discriminator_lr": [(1, 1e-4), (2, 5e-4)],
    "lam": [(0, -2), (1, 0), (5, 8)],
    "penalty_weight": [(7, 0.5)],
}


def aggregates_for(objective):
    allowed = []
    for aggregate in AGGREGATES.built_in:
        with suppress(SettingError):
            allowed.append(Config(objective=objective, aggregate=aggregate).aggregate)
    return allowed


@st.composite
def specs(draw):
    def choice(*options):
        return draw(st.sampled_from(options))

    objective = choice(*OBJECTIVES.built_in, *["minimax", "nonsaturating"] * 2)  # these two take the most aggregates
    config = Config(
        discriminators=choice(1, 2, 3, 5, 7),
        batch_size=choice(1, 2, 3, 6),
        split_batch=choice(True, False),
        width=choice(16, 48),
        latent_dim=choice(3, 17),
        diverse=choice(False, True),
        dropout=choice((0.3, 0.7), (0.0, 0.5), 0.2, None),
        slope=choice(0.0, 0.2),
        init=choice("he", "normal"),
        objective=objective,
        epsilon=choice(0.0, 0.01, 0.2),
        aggregate=choice(*aggregates_for(objective)),
        lam=choice("learned", "learned", 0, 1.0, 1e6, -3.0),
        lam_init=choice(0.126928, 2.0),
        lam_lr=choice(None, 0.05),
        conditional=choice(False, True),
        augment=draw(st.lists(st.sampled_from(AUGMENTATIONS), max_size=3)),
        mirror=choice(False, True),
        min_width=choice(4, 20),
        schedule={name: SCHEDULES[name] for name in draw(st.lists(st.sampled_from(list(SCHEDULES)), max_size=2))},
        lam_reward=choice(0.001, 0.1),
        penalty=choice(None, *PENALTIES),
        penalty_weight=choice("auto", 2.0),
        clip=choice(None, None, 0.05),
        update=choice("simultaneous", "alternating"),
        critic_steps=choice(1, 1, 2, 3),
        lr=choice(2e-4, 1e-3),
        discriminator_lr=choice(None, 4e-4),
        betas=choice((0.5, 0.999), (0, 0.99)),
        ema=choice(None, 0.05, 2.0),
        seed=draw(seeds),
    )
    size = choice((16, 16), (32, 32), (16, 24), (40, 24), (24, 24))
    return spec_for(config, (choice(1, 3, 4), *size), choice(2, 7))


@st.composite
def logits(draw):
    """float32 [N, B], out to ±1e4, and sometimes with odd strides."""
    rows, columns = draw(st.sampled_from([1, 2, 5])), draw(st.sampled_from([1, 3, 16, 100, 257, 600]))
    spread = draw(st.sampled_from([0.0, 1.0, 10.0, 100.0, 1e4]))
    table = (torch.rand(rows, 2 * columns, generator=seeded(draw(seeds))) * 2 - 1) * spread
    layouts = [table[:, :columns].contiguous(), table[:, columns:], table[:, ::2], table.T.contiguous().T[:, :columns]]
    return layouts[draw(st.integers(0, 3))]


@st.composite
def values(draw):
    """float32 [N] of one sign: spread out, tied, or a few roundings apart."""
    count, source = draw(st.sampled_from([1, 2, 5, 33, 64, 130])), seeded(draw(seeds))
    size = draw(st.sampled_from([1.0, -1.0])) * draw(st.sampled_from([1e-3, 1.386, 1e4]))
    shapes = [
        torch.rand(count, generator=source) + 0.01,
        torch.ones(count),
        1 + torch.randint(3, (count,), generator=source) / 2,
        1 + torch.randint(8, (count,), generator=source) * 2.0**-22,
        10 ** (-6 * torch.rand(count, generator=source)),
    ]
    return size * shapes[draw(st.integers(0, 4))]
