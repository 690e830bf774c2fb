"""The command line."""

import sys
import warnings
from collections.abc import Sequence

from tqdm import tqdm

from ..errors import FastgmanError
from ..utils.console import forgiving_console
from .parser import build_parser
from .settings import find_data

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    with forgiving_console():
        return _run(argv)


def _run(argv: Sequence[str] | None) -> int:
    args = build_parser().parse_args(argv)
    find_data(args)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: tqdm.write(f"fastgman: {message}", sys.stderr)
            args.command(args)
    except (FastgmanError, OSError) as error:
        print(f"fastgman: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("fastgman: interrupted", file=sys.stderr)
        return _INTERRUPTED
    return 0
