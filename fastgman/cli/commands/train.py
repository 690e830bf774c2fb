"""Train a run, or go on with one."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import fastgman

from ...config.rules import integer
from ...utils.run_files import PICTURE
from .. import flags
from ..settings import config_of, names_a_setting
from ..torchrun import joined

_FEW_IMAGES = 2000


def add_flags(command: ArgumentParser) -> None:
    command.usage = "fastgman train [DATA] [--out DIR] [--steps N] [--SETTING VALUE ...]"
    flags.add_training(command, "the run's folder (default: runs/ and DATA's name)")
    start = "start from this saved run's weights, and from its settings where no flag or preset changes them"
    command.add_argument("--init-from", type=Path, metavar="RUN", help=start)
    add_saving(command)


def add_saving(command: ArgumentParser) -> None:
    command.add_argument("--keep-every", type=int, metavar="N", help="also keep a checkpoint for every N steps")
    command.add_argument("--tensorboard", action="store_true", help="also write the metrics for TensorBoard")


def run(args: Namespace) -> None:
    check_counts(args)
    out = args.out or Path("runs", flags.name_of(args.data))
    config = None if args.init_from else config_of(args)
    data = flags.reading_of(args)
    options = {name: getattr(args, name) for name in ("init_from", "device", "backend", "progress", "tensorboard")}
    with joined(args.device) as speaks:
        config = config or config_of(args, base=_inherited(out, args.init_from))
        evaluator = flags.evaluator_of(args, data) if args.evaluate_every and speaks else None
        trainer = fastgman.Trainer(data, config, out, **options)
        if speaks and trainer.steps == 0 and not (args.init_from or names_a_setting(args)):
            _suggest_preset(data.images(None).shape)
        trainer.fit(args.steps, keep_every=args.keep_every, evaluate_every=args.evaluate_every, evaluator=evaluator)
    if speaks:
        say_where(out, trainer.steps)


def check_counts(args: Namespace) -> None:
    """Before any data are read."""
    for name, least in (("steps", 0), ("keep_every", 1), ("evaluate_every", 1)):
        if (count := getattr(args, name)) is not None:
            integer(least).check(f"--{name.replace('_', '-')}", count)


def say_where(out: Path, steps: int) -> None:
    print(f"{out} is at step {steps:,}. Its samples are in {out / PICTURE}")


def _suggest_preset(shape: tuple[int, ...]) -> None:
    count, channels, *_ = shape
    if channels > 1 or count < _FEW_IMAGES:
        kind = "colour images" if channels > 1 else "so few images"
        print(
            f"The defaults suit large grey sets. For {kind}, try --preset photos, with another --out.", file=sys.stderr
        )


def _inherited(out: Path, init_from: Path) -> fastgman.Config:
    """Once the run has begun it has the settings itself, and the one that it started from may be gone."""
    from ...distributed.group import Group
    from ...training.starting import default_config

    group = Group()
    with group.together():
        config = default_config(out, init_from) if group.leads else fastgman.Config()
    return group.broadcast(config)
