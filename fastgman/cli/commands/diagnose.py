"""Show whether a run's discriminators differ, and which of them drives the generator."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import fastgman

from .. import flags


def add_flags(command: ArgumentParser) -> None:
    command.add_argument("run", type=Path, metavar="RUN", help=flags.RUN)
    flags.add_real_data(command)
    command.add_argument("--count", type=int, default=1000, metavar="N", help="real and fake images (default: 1000)")
    command.add_argument("--out", type=Path, metavar="FILE", help="a .png for the plot (default: RUN/diagnosis.png)")
    command.add_argument("--json", action="store_true", help="print JSON, with the whole matrices")
    flags.add_overwrite(command)
    flags.add_seed(command)
    flags.add_device(command)


def run(args: Namespace) -> None:
    from ...evaluation.diagnosis import plot_output

    saved = fastgman.load(args.run, device=args.device)
    out = args.out or flags.folder_of(args.run) / "diagnosis.png"
    plot_output(out, args.overwrite)  # A bad path is refused before the work.
    diagnosis = fastgman.diagnose(saved, flags.real_data_of(args), count=args.count, seed=args.seed)
    print(diagnosis.as_json() if args.json else diagnosis)
    diagnosis.plot(out, overwrite=args.overwrite)
    print(f"The plot is in {out}", file=sys.stderr if args.json else sys.stdout)
