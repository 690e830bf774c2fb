"""Config on the command line. Flags and their help come from its fields, and it checks their values."""

import argparse
from contextlib import suppress
from dataclasses import Field, asdict, fields
from pathlib import Path
from typing import Any

from ..config.presets import PRESETS, stacked
from ..config.settings import Config
from ..errors import SettingError

_WORDS = {"none": None, "true": True, "false": False}
_SCHEDULE = "NAME=STEP:VALUE,STEP:VALUE,..."


def add_settings(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("settings")
    presets = f"stacked from left to right, under the other settings: {', '.join(PRESETS)}"
    group.add_argument("--preset", nargs="+", action="extend", default=[], metavar="NAME", help=presets)
    for setting in fields(Config):
        meaning, allowed = setting.metadata["meaning"], setting.metadata["rule"].allowed
        default = None if setting.default == () else setting.default
        options: dict[str, Any] = {"metavar": "VALUE", "help": f"{meaning}: {allowed} (default: {default})"}
        if setting.name == "schedule":
            about = f"{meaning}. Each word is {_SCHEDULE}, such as lr=0:3e-3,10000:0"
            options = {"metavar": "POINTS", "help": about, "action": "extend"}
        group.add_argument(
            "--" + setting.name.replace("_", "-"), nargs=_word_count(setting), default=argparse.SUPPRESS, **options
        )


def _word_count(setting: Field[Any]) -> str | int:
    if isinstance(setting.default, bool):
        return "?"
    return "+" if setting.name == "schedule" or "tuple" in str(setting.type) else 1


def find_data(args: argparse.Namespace) -> None:
    """A flag that takes any number of words has also taken DATA, if that follows it. Give it back."""
    if "preset" not in args or vars(args).get("data", "") is not None:
        return
    flexible = [setting.name for setting in fields(Config) if _word_count(setting) != 1]
    for name in ("preset", *flexible):
        words = _words_of(args, name)
        if words and not _is_allowed(name, words) and _is_allowed(name, words[:-1]) and _is_data(words[-1]):
            args.data = words[-1]
            setattr(args, name, words[:-1])
            return


def _is_allowed(name: str, words: list[str]) -> bool:
    try:
        if name == "preset":
            return bool(stacked(*words)) and len(set(words)) == len(words)
        Config.__dataclass_fields__[name].metadata["rule"].check(name, _setting(name, words))
    except SettingError:
        return False
    return True


def _is_data(word: str) -> bool:
    """Anything else is more likely a mistyped value, and is reported as one."""
    if Path(word).exists():
        return True
    from ..data.sources import is_name

    return is_name(word)


def config_of(args: argparse.Namespace, variant: str | None = None, base: Config | None = None) -> Config:
    """From the bottom up: `base`, the presets, the flags, and a variant such as gman-0,lr=1e-3,dropout=0.3:0.7."""
    settings = (asdict(base) if base else {}) | stacked(*args.preset)
    settings |= {
        each.name: _setting(each.name, _words_of(args, each.name)) for each in fields(Config) if each.name in args
    }
    for part in [] if variant is None else variant.split(","):
        name, is_setting, words = part.partition("=")
        settings |= {name.replace("-", "_"): _value(words.split(":"))} if is_setting else stacked(name)
    return Config(**settings)


def names_a_setting(args: argparse.Namespace) -> bool:
    return bool(args.preset) or any(setting.name in args for setting in fields(Config))


def _words_of(args: argparse.Namespace, name: str) -> list[str]:
    words = vars(args).get(name)
    return [words] if isinstance(words, str) else words or []


def _setting(name: str, words: list[str]) -> Any:
    if name != "schedule" or _value(words) is None:
        return _value(words)
    schedule = {}
    for word in words:
        varied, has_points, points = word.partition("=")
        if not has_points:
            raise SettingError(f"each word of --schedule must be {_SCHEDULE}; got {word!r}")
        schedule[varied.replace("-", "_")] = [_value(point.split(":")) for point in points.split(",")]
    return schedule


def _value(words: list[str]) -> Any:
    """What a flag's words mean in Python. A flag alone means true, and several words make a tuple."""
    if len(words) != 1:
        return tuple(_value([word]) for word in words) or True
    for kind in (int, float):
        with suppress(ValueError):
            return kind(words[0])
    return _WORDS.get(words[0].lower(), words[0])
