"""Calling the user's function during `fit`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..method.stats import Stats


class Callback:
    """An error in the function stops the run as True does, and is raised once the run has been saved."""

    def __init__(self, function: Callable[[Any, Stats], object] | None) -> None:
        self._function = function
        self.error: BaseException | None = None

    def asks_to_stop(self, trainer: Any, stats: Stats | None) -> bool:
        """Only a truth value counts, because a logging call may return anything, such as the bytes that it wrote."""
        try:
            answer = self._function(trainer, stats) if self._function is not None and stats else None
            is_truth = isinstance(answer, bool | np.bool_) or getattr(answer, "dtype", None) is torch.bool
            return is_truth and bool(answer)
        except BaseException as error:
            self.error = error
            return True
