"""Generative Multi-Adversarial Networks: one generator against N discriminators, trained fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .config.grid import grid
from .config.settings import Config
from .errors import DataError, FastgmanError, RunError, SettingError
from .method.aggregates import register_aggregate
from .method.objectives import register_objective
from .utils.version import __version__

if TYPE_CHECKING:
    from . import functional, nn
    from .data.images import load_images
    from .evaluation.diagnosis import Diagnosis, diagnose
    from .evaluation.gmam import gmam
    from .evaluation.quality import Evaluator, evaluate
    from .evaluation.table import Comparison, compare
    from .method.stats import Stats
    from .runs.evaluations import Scorer
    from .runs.loading import load
    from .runs.run import Run
    from .training.sweeps import Sweep, sweep
    from .training.trainer import Trainer

__all__ = [
    "Comparison",
    "Config",
    "DataError",
    "Diagnosis",
    "Evaluator",
    "FastgmanError",
    "Run",
    "RunError",
    "Scorer",
    "SettingError",
    "Stats",
    "Sweep",
    "Trainer",
    "__version__",
    "compare",
    "diagnose",
    "evaluate",
    "functional",
    "gmam",
    "grid",
    "load",
    "load_images",
    "nn",
    "register_aggregate",
    "register_objective",
    "sweep",
]

# These need torch, which takes seconds to import. `--help` and a refused setting should not wait for it.
_LAZY = {
    "Comparison": ".evaluation.table",
    "Diagnosis": ".evaluation.diagnosis",
    "Evaluator": ".evaluation.quality",
    "Run": ".runs.run",
    "Scorer": ".runs.evaluations",
    "Stats": ".method.stats",
    "Sweep": ".training.sweeps",
    "Trainer": ".training.trainer",
    "compare": ".evaluation.table",
    "diagnose": ".evaluation.diagnosis",
    "evaluate": ".evaluation.quality",
    "gmam": ".evaluation.gmam",
    "load": ".runs.loading",
    "load_images": ".data.images",
    "sweep": ".training.sweeps",
}


def __getattr__(name: str) -> Any:
    if name in ("functional", "nn"):
        return import_module(f".{name}", __name__)
    if name in _LAZY:
        return getattr(import_module(_LAZY[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
