"""Telling training data from held-out data by their names."""

import posixpath
import re
from collections.abc import Collection

from .messages import warn_passed_over

_TRAINING = re.compile(r"(?<![a-z])train(ing)?(set|data)?(?![a-z])")
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id|idation)?|dev|eval)(set|data)?(?![a-z])")


def training_split(names: Collection[str]) -> list[str]:
    """The names that say "train", or all if none does. A folder that holds them all says nothing."""
    top = posixpath.commonprefix(list(names)).rfind("/") + 1
    is_training = {name: bool(_TRAINING.search(snake_case(name[top:]))) for name in names}
    if not any(is_training.values()):
        return list(names)
    warn_passed_over([name for name in names if not is_training[name] and not is_held_out(name[top:])])
    return [name for name in names if is_training[name]]


def is_held_out(name: str) -> bool:
    """Whether the name is that of a test or validation split."""
    return bool(_HELD_OUT.search(snake_case(name)))


def snake_case(name: str) -> str:
    """trainX is train_x, and XTrain is x_train."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
