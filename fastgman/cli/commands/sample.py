"""Draw samples from a run."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import fastgman

from ...config.rules import OFF, integer
from ...utils.run_files import GRIDS
from .. import flags


def add_flags(command: ArgumentParser) -> None:
    command.add_argument("run", type=Path, metavar="RUN", help=flags.RUN)
    forms = "a .png for a grid, a .npy for an array, or a folder for single pictures (default: a grid in RUN/samples)"
    command.add_argument("--out", metavar="PATH", help=forms)
    command.add_argument("--count", type=int, metavar="N", help="how many samples (default: 64) or walks (default: 8)")
    command.add_argument("--interpolate", type=int, metavar="FRAMES", help="walk from each latent to the next")
    flags.add_seed(command)
    flags.add_device(command)


def run(args: Namespace) -> None:
    frames = (integer(2) | OFF).check("--interpolate", args.interpolate)
    from ...runs.sample_files import write_samples

    run = fastgman.load(args.run, device=args.device)
    count = (8 if frames else 64) if args.count is None else args.count
    batches, total = run.batches(count, args.seed, between=frames), count * (frames or 1)
    name = f"step-{run.steps:07d}-seed-{args.seed}-count-{count}{f'-between-{frames}' if frames else ''}.png"
    where = write_samples(batches, total, args.out or str(flags.folder_of(args.run) / GRIDS / name), frames)
    print(f"{total:,} samples are in {where}")
