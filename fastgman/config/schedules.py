"""Settings that follow straight lines between given steps."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from ..errors import SettingError
from .rules import REAL_NUMBER, check_names, integer, number, plain

Points = tuple[tuple[int, float], ...]  # (steps done, value), in order of step

_VALUES = {"lr": number(), "discriminator_lr": number(), "lam": REAL_NUMBER, "penalty_weight": number()}
SCHEDULED = tuple(_VALUES)


class Schedule(dict[str, Points]):
    """A dict that cannot change, so that a Config stays frozen and hashable."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule, (dict(self),)

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a Config's schedule cannot change; build a new Config")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def checked_schedule(given: Mapping[str, Any]) -> Schedule:
    check_names("scheduled setting", given, SCHEDULED)
    return Schedule({name: _checked_points(name, given[name]) for name in SCHEDULED if name in given})


def _checked_points(name: str, given: Any) -> Points:
    where = f"schedule[{name!r}]"
    try:
        pairs = [(step, value) for step, value in given]
    except (TypeError, ValueError):
        pairs = []
    if not pairs:
        raise SettingError(f"{where} must be a list of (step, value) pairs; got {given!r}")
    points = tuple(
        (_whole_step(where, step), float(_VALUES[name].check(f"a value in {where}", value))) for step, value in pairs
    )
    for (earlier, _), (later, _) in pairwise(points):
        if later <= earlier:
            raise SettingError(f"the steps in {where} must rise, and {later:,} follows {earlier:,}")
    return points


def _whole_step(where: str, step: Any) -> int:
    """People write steps such as 1e4 and steps / 2."""
    if REAL_NUMBER.accepts(plain(step)) and step % 1 == 0:
        step = int(step)
    return integer(0).check(f"a step in {where}", step)
