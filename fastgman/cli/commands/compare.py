"""Print the GMAM table of some runs."""

from argparse import ArgumentParser, Namespace

import fastgman

from .. import flags


def add_flags(command: ArgumentParser) -> None:
    runs = "runs, of which those that differ only in their seed form one variant; or a sweep's or a variant's folder"
    command.add_argument("runs", nargs="+", metavar="RUN", help=runs)
    flags.add_real_data(command)
    command.add_argument("--count", type=int, default=1000, metavar="N", help="real and fake images (default: 1000)")
    command.add_argument("--out", metavar="FILE", help="also write the table as .json or .csv")
    flags.add_overwrite(command)
    flags.add_seed(command)
    flags.add_device(command)


def run(args: Namespace) -> None:
    from ...evaluation.table import table_output

    if args.out:
        table_output(args.out, args.overwrite)  # A bad path is refused before the work.
    table = fastgman.compare(args.runs, flags.real_data_of(args), count=args.count, seed=args.seed, device=args.device)
    print(table)
    if args.out:
        table.write(args.out, overwrite=args.overwrite)
