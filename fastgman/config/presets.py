"""Named groups of settings: two recipes, and variants that set only what defines them."""

from typing import Any

from .rules import check_names

_WASSERSTEIN: dict[str, Any] = {
    "objective": "wasserstein",
    "update": "alternating",
    "critic_steps": 5,
    "discriminator_lr": None,
}

PRESETS: dict[str, dict[str, Any]] = {
    # Spells out the whole recipe, so that tuning the defaults never moves it.
    "paper": {
        "discriminators": 5,
        "batch_size": 100,
        "split_batch": True,
        "augment": (),
        "mirror": False,
        "width": 128,
        "min_width": 4,
        "latent_dim": 100,
        "diverse": True,
        "dropout": (0.3, 0.7),
        "slope": 0.0,
        "init": "normal",
        "objective": "minimax",
        "epsilon": 0.01,
        "aggregate": "arithmetic",
        "lam": "learned",
        "lam_init": 0.126928,
        "lam_lr": None,
        "lam_reward": 0.001,
        "penalty": None,
        "penalty_weight": "auto",
        "clip": None,
        "update": "simultaneous",
        "critic_steps": 1,
        "lr": 2e-4,
        "discriminator_lr": None,
        "betas": (0.5, 0.999),
        "ema": None,
        "schedule": None,
    },
    # Five discriminators see one batch, each through its own translation.
    "photos": {
        "discriminators": 5,
        "batch_size": 100,
        "split_batch": False,
        "augment": ("translation",),
        "width": 256,
        "min_width": 32,
        "penalty": "r1",
        "penalty_weight": 0.03,
        "lr": 1e-3,
        "discriminator_lr": None,
    },
    "gan": {"discriminators": 1, "objective": "minimax"},
    "mod-gan": {"discriminators": 1, "objective": "nonsaturating"},
    "gman-0": {"aggregate": "arithmetic", "lam": 0.0},
    "gman-1": {"aggregate": "arithmetic", "lam": 1.0},
    "gman-max": {"aggregate": "max"},
    "gman-star": {"aggregate": "arithmetic", "lam": "learned"},
    "f-boost": {"aggregate": "f-boost", "split_batch": False},
    "p-boost": {"aggregate": "p-boost", "split_batch": False},
    "wgan": _WASSERSTEIN | {"clip": 0.01, "penalty": None, "lr": 5e-5, "betas": (0.0, 0.99)},
    "wgan-gp": _WASSERSTEIN | {"clip": None, "penalty": "gp", "penalty_weight": 10.0, "lr": 1e-4, "betas": (0.0, 0.9)},
}


def stacked(*names: str) -> dict[str, Any]:
    """The presets' settings, with later ones on top."""
    check_names("preset", names, PRESETS)
    return {key: value for name in names for key, value in PRESETS[name].items()}
