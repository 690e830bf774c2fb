"""Print the GMAM table of some runs."""

from argparse import ArgumentParser, Namespace

import fastgman

from .. import flags


def add_flags(command: ArgumentParser) -> None:
    command.add_argument("runs", nargs="+", metavar="RUN", help="runs that differ only in their seed form one variant")
    command.add_argument("--data", required=True, metavar="DATA", help=flags.DATA)
    command.add_argument("--count", type=int, default=1000, metavar="N", help="real and fake images (default: 1000)")
    command.add_argument("--out", metavar="FILE", help="also write the table as .json or .csv")
    flags.add_reading(command)
    flags.add_seed(command)
    flags.add_device(command)


def run(args: Namespace) -> None:
    from ...evaluation.table import check_table_path

    out = args.out and check_table_path(args.out)
    table = fastgman.compare(args.runs, flags.reading_of(args), count=args.count, seed=args.seed, device=args.device)
    print(table)
    if out:
        table.write(out)
