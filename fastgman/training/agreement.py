"""What the ranks of one run must have in common."""

from dataclasses import asdict

from ..config.settings import Config
from ..data.samples import Samples
from ..distributed.group import Group
from ..errors import SettingError
from .pace import FitOptions

_OWN_RUNS = "for a run in each process, give data_parallel=False"


def check_same_config(group: Group, config: Config) -> None:
    first, *others = group.all_gather(asdict(config))
    if differing := ", ".join(name for name in first if any(other[name] != first[name] for other in others)):
        raise SettingError(f"the ranks of one run need the same settings, and differ in {differing}; {_OWN_RUNS}")


def check_same_data(group: Group, samples: Samples) -> None:
    if not group.alone and len(set(group.all_gather(samples.digest))) > 1:
        raise SettingError(f"the ranks of one run need the same data, of which each draws its share; {_OWN_RUNS}")


def agreed_options(group: Group, options: FitOptions) -> FitOptions:
    """Rank 0's numbers, with this rank's own evaluator and callback."""
    first, *others = group.all_gather(options._replace(evaluator=None, callback=None))
    if any(other.steps != first.steps for other in others):
        raise SettingError(f"the ranks of one run need the same steps; {_OWN_RUNS}")
    every = first.callback_every if any(group.all_gather(options.callback is not None)) else None
    return first._replace(evaluator=options.evaluator, callback=options.callback, callback_every=every)
