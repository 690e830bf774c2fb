"""Telling training data from held-out data by their names."""

import re
from collections.abc import Collection

from .messages import warn_passed_over

_TRAINING = re.compile(r"(?<![a-z])train(ing)?(set|data)?(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id|idation)?|dev|eval)(set|data)?(?![a-z])", re.IGNORECASE)


def training_split(names: Collection[str]) -> list[str]:
    """The names that say "train", or all if none does."""
    training = [name for name in names if _TRAINING.search(name)]
    if training:
        warn_passed_over([name for name in names if not _TRAINING.search(name) and not is_held_out(name)])
    return training or list(names)


def is_held_out(name: str) -> bool:
    """Whether the name is that of a test or validation split."""
    return bool(_HELD_OUT.search(name))
