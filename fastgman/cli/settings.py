"""Config on the command line. Flags and their help come from its fields, and it checks their values."""

import argparse
from contextlib import suppress
from dataclasses import fields
from typing import Any

from ..config.presets import PRESETS, stacked
from ..config.settings import Config

_WORDS = {"none": None, "true": True, "false": False}


def add_settings(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("settings")
    presets = f"stacked from left to right, under the other settings: {', '.join(PRESETS)}"
    group.add_argument("--preset", nargs="+", action="extend", default=[], metavar="NAME", help=presets)
    for setting in fields(Config):
        meaning, allowed = setting.metadata["meaning"], setting.metadata["rule"].allowed
        group.add_argument(
            "--" + setting.name.replace("_", "-"), nargs="*" if isinstance(setting.default, bool) else "+",
            default=argparse.SUPPRESS, metavar="VALUE", help=f"{meaning}: {allowed} (default: {setting.default})",
        )  # fmt: skip


def config_of(args: argparse.Namespace, variant: str | None = None) -> Config:
    """A variant, such as gman-0,discriminators=2,dropout=0.3:0.7, goes on top of the presets and the flags."""
    settings = stacked(*args.preset)
    settings |= {each.name: _value(getattr(args, each.name)) for each in fields(Config) if each.name in args}
    for part in [] if variant is None else variant.split(","):
        name, is_setting, words = part.partition("=")
        settings |= {name.replace("-", "_"): _value(words.split(":"))} if is_setting else stacked(name)
    return Config(**settings)


def _value(words: list[str]) -> Any:
    """What a flag's words mean in Python. A flag alone means true, and two words make a pair."""
    if len(words) != 1:
        return tuple(_value([word]) for word in words) or True
    for kind in (int, float):
        with suppress(ValueError):
            return kind(words[0])
    return _WORDS.get(words[0].lower(), words[0])
