"""Rules for settings. A rule both tests a value and says what it allows, so errors and help cannot drift from it."""

from collections.abc import Callable, Collection, Iterable, Set
from dataclasses import dataclass
from difflib import get_close_matches
from math import inf
from numbers import Integral, Real
from typing import Any

from ..errors import SettingError


@dataclass(frozen=True)
class Rule:
    allowed: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(f"{self.allowed}, or {other.allowed}", lambda value: self.accepts(value) or other.accepts(value))

    def check(self, name: str, value: Any) -> Any:
        """Return the value in built-in types, or raise a SettingError that names it."""
        converted = plain(value)
        if not self.accepts(converted):
            raise SettingError(f"{name} must be {self.allowed}; got {value!r}")
        return converted


def plain(value: Any) -> Any:
    """Turn lists, and the scalars and vectors of NumPy and torch, into what JSON can write and a Config can hash."""
    if hasattr(value, "tolist") and getattr(value, "ndim", None) in (0, 1):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(plain(item) for item in value)
    if isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    return float(value) if isinstance(value, Real) else value


def one_of(*choices: Any) -> Rule:
    names = ", ".join(map(repr, choices))
    return Rule(
        names if len(choices) == 1 else f"one of {names}",
        lambda value: any(isinstance(value, type(choice)) and value == choice for choice in choices),
    )


def integer(least: int, multiple_of: int = 1) -> Rule:
    kind = "an integer" if multiple_of == 1 else f"a multiple of {multiple_of}"
    return Rule(f"{kind} ≥ {least}", lambda value: type(value) is int and value >= least and value % multiple_of == 0)


def number(below: float = inf, zero: bool = True) -> Rule:
    """A finite number from 0 up to, but not including, `below`."""
    return Rule(
        f"a number {'≥' if zero else '>'} 0" + (f" and < {below:g}" if below < inf else ""),
        lambda value: type(value) in (int, float) and 0 <= value < below and (zero or value > 0),
    )


def pair(rule: Rule) -> Rule:
    return Rule(
        f"two values, each {rule.allowed}",
        lambda value: isinstance(value, tuple) and len(value) == 2 and all(map(rule.accepts, value)),
    )


def some_of(*choices: Any) -> Rule:
    each = one_of(*choices)
    return Rule(
        f"any of {', '.join(map(repr, choices))}",
        lambda value: all(map(each.accepts, value if isinstance(value, tuple | Set) else [value])),
    )


def check_names(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    """Refuse the first name that is not a known one."""
    for name in names:
        if not isinstance(name, str) or name not in known:
            guess = "".join(f" (did you mean {match!r}?)" for match in get_close_matches(str(name), known, n=1))
            raise SettingError(f"unknown {kind} {name!r}{guess}; the {kind}s are {', '.join(known)}")


OFF = one_of(None)
REAL_NUMBER = Rule(
    "a finite number that float32 holds", lambda value: type(value) in (int, float) and abs(value) < 3.4e38
)
FLAG = one_of(True, False)
SEED = Rule("an integer from 0 to 2**63 - 1", lambda value: type(value) is int and 0 <= value < 2**63)
