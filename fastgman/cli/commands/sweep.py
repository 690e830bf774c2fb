"""Train variants with several seeds each, and write a report."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import fastgman

from ...config.grid import combinations
from ...errors import SettingError
from .. import flags
from ..settings import config_of
from ..torchrun import joined

_PASSED_ON = ("steps", "seeds", "evaluate_every", "keep_every", "side_by_side", "device", "backend", "progress")


def add_flags(command: ArgumentParser) -> None:
    command.usage = "fastgman sweep [DATA] [--variants VARIANT ...] [--grid SETTING=A,B ...] [--SETTING VALUE ...]"
    variant = "presets and settings joined by commas, such as gman-0,discriminators=2,dropout=0.3:0.7"
    command.add_argument("--variants", nargs="+", action="extend", default=[], metavar="VARIANT", help=variant)
    grid = "every combination of these values, on top of each variant: discriminators=1,5 lam=0,1"
    command.add_argument("--grid", nargs="+", action="extend", default=[], metavar="SETTING=A,B", help=grid)
    command.add_argument("--seeds", type=int, default=3, metavar="N", help="how many, from --seed (default: 3)")
    command.add_argument("--side-by-side", type=int, metavar="N", help="runs at a time (default: 8 on a GPU, else 1)")
    command.add_argument("--keep-every", type=int, metavar="N", help="also keep a checkpoint for every N steps")
    flags.add_overwrite(command)
    flags.add_training(command, "the sweep's folder (default: runs/ and DATA's name with -sweep)")


def run(args: Namespace) -> None:
    variants = {variant: config_of(args, variant) for variant in _variants_of(args)}
    data, out = flags.reading_of(args), args.out or Path("runs", f"{flags.name_of(args.data)}-sweep")
    asked = args.metric != "auto" or args.inception_weights or args.evaluate_every
    options = {name: getattr(args, name) for name in _PASSED_ON}
    with joined(args.device) as speaks:
        evaluator = flags.evaluator_of(args, data) if asked else None
        result = fastgman.sweep(data, variants, out, evaluator=evaluator, overwrite=args.overwrite, **options)
    if speaks:
        for path, why in result.diverged.items():
            print(f"{path}: {why}")
        if result.table:
            print(result.table)
        print(f"The report is {result.report}, and scores.csv beside it has a row for each run")


def _variants_of(args: Namespace) -> list[str]:
    if not args.grid:
        if not args.variants:
            raise SettingError("a sweep needs --variants, --grid or both")
        return args.variants
    axes: dict[str, list[str]] = {}
    for axis in args.grid:
        setting, _, values = axis.partition("=")
        setting = setting.replace("-", "_")
        if not values or "=" in values or setting in axes:
            raise SettingError(f"--grid takes each setting once, as in discriminators=1,5 lam=0,1; got {axis!r}")
        axes[setting] = values.split(",")
    points = list(combinations(axes))
    return [f"{variant},{point}" for variant in args.variants for point in points] or points
