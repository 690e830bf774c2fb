"""Every combination of some settings, as the variants of a sweep."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from ..errors import SettingError
from .settings import Config


def grid(config: Config | None = None, /, **settings: Iterable[Any]) -> dict[str, Config]:
    """The variants for `sweep`: `config` (by default `Config()`) with each combination of the listed values.

    `grid(config, discriminators=[1, 5], lam=[0, 1])` gives four, with names such as "discriminators=5,lam=0".
    """
    if not isinstance(config, Config | None):
        raise SettingError(f"config must be a fastgman.Config; got {type(config).__name__}")
    variants = {}
    for name, chosen in combinations(settings).items():
        try:
            variants[name] = replace(config or Config(), **chosen)
        except SettingError as error:
            raise SettingError(f"variant {name}: {error}") from None
    return variants


def combinations(settings: Mapping[str, Iterable[Any]]) -> dict[str, dict[str, Any]]:
    """By name, as the command line writes a variant. The last setting changes fastest."""
    if not settings:
        raise SettingError("a grid needs at least one setting, with a list of values")
    if "seed" in settings:
        raise SettingError("a grid cannot vary the seed; give the sweep its seeds")
    axes = []
    for setting, given in settings.items():
        is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
        values = list(given) if is_list else []
        axes.append({f"{setting}={_written(value)}": value for value in values})
        if not values or len(axes[-1]) < len(values):
            raise SettingError(f"a grid needs a list of distinct values for {setting}; got {given!r}")
    return {
        ",".join(parts): {setting: axis[part] for setting, axis, part in zip(settings, axes, parts, strict=True)}
        for parts in product(*axes)
    }


def _written(value: Any) -> str:
    return ":".join(map(_written, value)) if isinstance(value, list | tuple) and value else str(value)
