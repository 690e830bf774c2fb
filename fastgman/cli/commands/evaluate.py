"""Score a run's samples against real images, and print the scores as JSON."""

import json
from argparse import ArgumentParser, Namespace

import fastgman

from .. import flags


def add_flags(command: ArgumentParser) -> None:
    command.add_argument("run", metavar="RUN", help=f"{flags.RUN}, or a set of images")
    flags.add_real_data(command)
    count = "images to score (default: 50,000 for inception, else 10,000)"
    command.add_argument("--count", type=int, metavar="N", help=count)
    command.add_argument("--real-count", type=int, metavar="N", help="real images at most (default: --count)")
    flags.add_scoring(command)
    flags.add_seed(command)
    flags.add_device(command)


def run(args: Namespace) -> None:
    options = {name: getattr(args, name) for name in ("count", "real_count", "seed", "inception_weights", "device")}
    scores = fastgman.evaluate(args.run, flags.real_data_of(args), args.metric, progress=True, **options)
    print(json.dumps(scores, indent=1))
