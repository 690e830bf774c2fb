"""The runs that a sweep is made of: their folders, their configs and their networks."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ..config.rules import check_names, integer
from ..config.settings import Config
from ..errors import SettingError
from ..ops.random import key_of
from ..utils.devices import CPU, seeded
from ..utils.run_files import SWEEP_FILES

_LONGEST_FOLDER_BYTES = 255

Variants = Mapping[str, Config] | Sequence[str]
OwnGenerator = nn.Module | Callable[[Config], nn.Module] | None
OwnDiscriminators = Iterable[nn.Module] | Callable[[Config], Iterable[nn.Module]] | None


class Job(NamedTuple):
    """One run of a sweep."""

    variant: str
    path: Path
    config: Config
    own: dict[str, Any]  # The user's generator and discriminators, or functions that build them.

    def networks(self) -> dict[str, Any]:
        """As keywords for `Trainer` and `load`. The run's seed decides the first weights that a function draws."""
        networks = {}
        for role, given in self.own.items():
            with seeded(key_of(self.config.seed, f"own {role}"), CPU):
                built = given(self.config) if _is_factory(given) else given
                networks[role] = _listed(built) if role == "discriminators" else built
        return networks


def plan_jobs(variants: Variants, seeds: int | Sequence[int], out: Path, **own: Any) -> list[Job]:
    """`own` has the generator and the discriminators, each for all variants or in a mapping by variant."""
    configs = _configs_of(variants)
    by_role = {role: _by_variant(role, given, configs) for role, given in own.items()}

    jobs = []
    taken = {name: name for name in SWEEP_FILES}
    for name, config in configs.items():
        folder = _folder_for(name)
        if folder.casefold() in taken:
            raise SettingError(f"{taken[folder.casefold()]!r} and variant {name!r} would share the folder {folder!r}")
        taken[folder.casefold()] = name
        networks = {role: each[name] for role, each in by_role.items() if each.get(name) is not None}
        for seed in _seeds_of(config, seeds):
            jobs.append(Job(name, out / folder / f"seed-{seed}", replace(config, seed=seed), networks))
    return jobs


def _configs_of(variants: Variants) -> Mapping[str, Config]:
    names = list(variants) if isinstance(variants, Iterable) and not isinstance(variants, str) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise SettingError("variants must be a list of presets, or a mapping of names to configs, and not empty")
    configs = variants if isinstance(variants, Mapping) else {name: Config.preset(name) for name in names}
    for name, config in configs.items():
        if not isinstance(config, Config):
            raise SettingError(f"variant {name!r} must be a fastgman.Config; got {type(config).__name__}")
    return configs


def _folder_for(variant: str) -> str:
    safe = re.sub(r"[^\w.,=+-]+", "_", variant).strip(".") or "_"
    if len(safe.encode()) <= _LONGEST_FOLDER_BYTES:
        return safe
    return f"{safe[:50]}-{sha256(safe.encode()).hexdigest()[:12]}"


def _seeds_of(config: Config, seeds: int | Sequence[int]) -> Iterable[int]:
    if isinstance(seeds, Sequence) and seeds:
        return dict.fromkeys(seeds)
    return range(config.seed, config.seed + integer(1).check("seeds", seeds))


def _by_variant(role: str, given: Any, configs: Mapping[str, Config]) -> dict[str, Any]:
    if isinstance(given, Mapping):
        check_names("variant", given, configs)
        return {name: _by_variant(role, each, {name: configs[name]})[name] for name, each in given.items()}
    if _is_factory(given):
        if (isinstance(given, type) and issubclass(given, nn.Module)) or not _takes_one_argument(given):
            raise SettingError(f"a function that builds the {role} must take the run's config: lambda config: ...")
    elif given is not None and role == "discriminators":
        if len({config.discriminators for config in configs.values()}) > 1:
            raise SettingError(
                "the variants differ in their number of discriminators, which one list cannot follow; "
                "give a function: lambda config: [... for _ in range(config.discriminators)]"
            )
        given = _listed(given)
    return dict.fromkeys(configs, given)


def _is_factory(given: Any) -> bool:
    return callable(given) and not isinstance(given, nn.Module)


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True


def _listed(discriminators: Any) -> Any:
    """An iterator would serve only the first run."""
    return list(discriminators) if isinstance(discriminators, Iterator) else discriminators
