"""Train a run, or go on with one."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import fastgman

from ...config.rules import OFF, integer
from ...utils.run_files import PICTURE
from .. import flags
from ..settings import config_of
from ..torchrun import joined


def add_flags(command: ArgumentParser) -> None:
    command.usage = "fastgman train [DATA] [--out DIR] [--steps N] [--SETTING VALUE ...]"
    flags.add_training(command, "the run's folder (default: runs/ and DATA's name)")
    command.add_argument("--keep-every", type=int, metavar="N", help="also keep a checkpoint for every N steps")
    command.add_argument("--tensorboard", action="store_true", help="also write the metrics for TensorBoard")


def run(args: Namespace) -> None:
    config, out = config_of(args), args.out or Path("runs", flags.name_of(args.data))
    integer(0).check("--steps", args.steps)
    every = {name: (integer(1) | OFF).check(name, getattr(args, name)) for name in ("keep_every", "evaluate_every")}
    data = flags.reading_of(args)
    options = {name: getattr(args, name) for name in ("device", "backend", "progress", "tensorboard")}
    with joined(args.device) as speaks:
        evaluator = flags.evaluator_of(args, data) if args.evaluate_every and speaks else None
        steps = fastgman.Trainer(data, config, out, **options).fit(args.steps, **every, evaluator=evaluator).steps
    if speaks:
        print(f"{out} is at step {steps:,}. Its samples are in {out / PICTURE}")
