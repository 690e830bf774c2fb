"""The parser, put together from the commands' modules."""

import re
from argparse import ArgumentParser

from ..utils.version import __version__
from .commands import compare, diagnose, doctor, evaluate, export, resume, sample, sweep, train

_COMMANDS = (train, resume, sample, export, evaluate, compare, diagnose, sweep, doctor)
_NEGATIVE = re.compile(r"-\.?\d")  # Before Python 3.14, argparse takes -1e-3 for a flag.


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="fastgman", description="Train one generator against N discriminators.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name, about = module.__name__.rpartition(".")[2], module.__doc__
        command = subparsers.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.set_defaults(command=module.run)
        command._negative_number_matcher = _NEGATIVE
        module.add_flags(command)
    return parser
