"""Train variants with several seeds each, and write a report."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import fastgman

from .. import flags
from ..settings import config_of
from ..torchrun import joined


def add_flags(command: ArgumentParser) -> None:
    command.usage = "fastgman sweep [DATA] --variants VARIANT ... [--seeds N] [--SETTING VALUE ...]"
    variant = "presets and settings joined by commas, such as gman-0,discriminators=2,dropout=0.3:0.7"
    command.add_argument("--variants", nargs="+", required=True, metavar="VARIANT", help=variant)
    command.add_argument("--seeds", type=int, default=3, metavar="N", help="how many, from --seed (default: 3)")
    command.add_argument("--side-by-side", type=int, metavar="N", help="runs at a time (default: 8 on a GPU, else 1)")
    flags.add_training(command, "the sweep's folder (default: runs/ and DATA's name with -sweep)")


def run(args: Namespace) -> None:
    variants = {variant: config_of(args, variant) for variant in args.variants}
    data, out = flags.reading_of(args), args.out or Path("runs", f"{flags.name_of(args.data)}-sweep")
    asked = args.metric != "auto" or args.inception_weights or args.evaluate_every
    names = ("steps", "seeds", "evaluate_every", "side_by_side", "device", "backend", "progress")
    with joined(args.device) as speaks:
        evaluator = flags.evaluator_of(args, data) if asked else None
        result = fastgman.sweep(
            data, variants, out, evaluator=evaluator, **{name: getattr(args, name) for name in names}
        )
    if speaks:
        for path, why in result.diverged.items():
            print(f"{path}: {why}")
        print(*([result.table] if result.table else []), f"The report is {result.report}", sep="\n")
