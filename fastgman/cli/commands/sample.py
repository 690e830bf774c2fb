"""Draw samples from a run."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

import fastgman

from ...config.rules import OFF, integer
from ...utils.run_files import GRIDS
from .. import flags


def add_flags(command: ArgumentParser) -> None:
    command.add_argument("run", type=Path, metavar="RUN", help=flags.RUN)
    command.add_argument(
        "--out",
        metavar="PATH",
        help="a .png for a grid, a .gif for an animation of walks, a .npy for an array, or a folder for single "
        "pictures (default: a grid in RUN/samples)",
    )
    command.add_argument(
        "--count",
        type=int,
        metavar="N",
        help="how many samples (default: 64, or in a grid 10 of each class) or walks (default: 8, or in a GIF 16)",
    )
    command.add_argument("--label", metavar="CLASS", help="one class, by name or number (default: as in the data)")
    command.add_argument("--interpolate", type=int, metavar="FRAMES", help="walk from each latent to the next")
    flags.add_overwrite(command)
    flags.add_seed(command)
    flags.add_device(command)


def run(args: Namespace) -> None:
    (integer(1) | OFF).check("--count", args.count)
    frames = (integer(2) | OFF).check("--interpolate", args.interpolate)
    run = fastgman.load(args.run, device=args.device)
    label = args.label
    if label and label not in run.classes and label.isdecimal():
        label = int(label)
    out = args.out or flags.folder_of(args.run) / GRIDS / _default_name(run.steps, args)
    first, *others = run.save_samples(out, args.count, args.seed, label=label, between=frames, overwrite=args.overwrite)
    print(f"The samples are in {f'{len(others) + 1:,} pictures, from {first} to {others[-1]}' if others else first}")


def _default_name(steps: int, args: Namespace) -> str:
    label = args.label and re.sub(r"\W+", "_", args.label)[:40]
    options = {"seed": args.seed, "count": args.count, "between": args.interpolate, "label": label}
    parts = [f"{name}-{value}" for name, value in options.items() if value is not None]
    return f"step-{steps:07d}-{'-'.join(parts)}.png"
