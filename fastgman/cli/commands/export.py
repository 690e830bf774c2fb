"""Write a run's generator for use without fastgman."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import fastgman

from .. import flags


def add_flags(command: ArgumentParser) -> None:
    command.add_argument("run", type=Path, metavar="RUN", help=flags.RUN)
    command.add_argument("--out", type=Path, metavar="FILE", help="a .pt2 or .onnx file (default: RUN/generator.pt2)")
    flags.add_overwrite(command)


def run(args: Namespace) -> None:
    out = args.out or flags.folder_of(args.run) / "generator.pt2"
    fastgman.load(args.run, device="cpu").export(out, overwrite=args.overwrite)
    print(f"The generator is in {out}")
