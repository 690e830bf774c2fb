"""The command line."""

import sys
import warnings
from collections.abc import Sequence

from tqdm import tqdm

from ..errors import FastgmanError
from .parser import build_parser

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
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
