"""The command line. Flags and their help come from Config, which also checks their values."""

import argparse
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from .config import BACKENDS, Config
from .errors import FastgmanError, SettingError
from .presets import PRESETS
from .rules import integer
from .version import __version__

_WORDS = {"none": None, "true": True, "false": False}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    try:
        args.command(args)
    except FastgmanError as error:
        print(f"fastgman: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("fastgman: interrupted", file=sys.stderr)
        return _INTERRUPTED
    return 0


def _train(args: argparse.Namespace) -> None:
    given = {setting.name: _value(getattr(args, setting.name)) for setting in fields(Config) if setting.name in args}
    config = Config.preset(*args.preset, **given)
    integer(0).check("steps", args.steps)
    out = args.out or Path("runs", args.data.resolve().name.partition(".")[0] if args.data else "digits")

    from .runs.folder import PICTURE
    from .trainer import Trainer

    trainer = Trainer(args.data, config, out, device=args.device, backend=args.backend, progress=args.progress)
    trainer.fit(args.steps)
    print(f"{out} is at step {trainer.steps:,}. Its samples are in {out / PICTURE}")


def _sample(args: argparse.Namespace) -> None:
    if args.out and args.out.suffix.lower() != ".png":
        raise SettingError(f"out must be a .png file; got {str(args.out)!r}")

    from .runs.folder import load
    from .runs.pictures import write_grid

    run = load(args.run, device=args.device)
    folder = args.run if args.run.is_dir() else args.run.parent
    out = args.out or folder / "samples" / f"step-{run.steps:07d}-seed-{args.seed}-count-{args.count}.png"
    write_grid(run.sample(args.count, args.seed), out)
    print(f"{args.count:,} samples are in {out}")


def _value(words: list[str]) -> Any:
    """What a flag's words mean in Python. A flag alone means true, and two words make a pair."""
    if len(words) != 1:
        return tuple(_value([word]) for word in words) or True
    for kind in (int, float):
        with suppress(ValueError):
            return kind(words[0])
    return _WORDS.get(words[0].lower(), words[0])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastgman", description="Train one generator against N discriminators.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train a run, or go on with one", allow_abbrev=False)
    train.set_defaults(command=_train)
    train.usage = "fastgman train [DATA] [--out DIR] [--steps N] [--preset NAME ...] [--SETTING VALUE ...]"
    train.add_argument(
        "data", nargs="?", type=Path, metavar="DATA",
        help="an IDX file or a folder of them, or a .npy or .npz file (default: 5,000 MNIST digits)",
    )  # fmt: skip
    train.add_argument("--out", type=Path, metavar="DIR", help="the run's folder (default: runs/ and DATA's name)")
    train.add_argument("--steps", type=int, default=2000, metavar="N", help="steps in all (default: %(default)s)")
    train.add_argument(
        "--preset", nargs="+", action="extend", default=[], metavar="NAME",
        help=f"stacked from left to right, under the settings: {', '.join(PRESETS)}",
    )  # fmt: skip
    train.add_argument("--backend", choices=BACKENDS, default="auto", help="what computes the step (default: auto)")
    train.add_argument("--no-progress", dest="progress", action="store_false", help="show no progress bar")
    settings = train.add_argument_group("settings")
    for setting in fields(Config):
        meaning, allowed = setting.metadata["meaning"], setting.metadata["rule"].allowed
        settings.add_argument(
            "--" + setting.name.replace("_", "-"), nargs="*" if isinstance(setting.default, bool) else "+",
            default=argparse.SUPPRESS, metavar="VALUE", help=f"{meaning}: {allowed} (default: {setting.default})",
        )  # fmt: skip

    sample = commands.add_parser("sample", help="draw a grid of samples from a run", allow_abbrev=False)
    sample.set_defaults(command=_sample)
    sample.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or its checkpoint")
    sample.add_argument("--out", type=Path, metavar="PNG", help="the picture (default: in the run's samples folder)")
    sample.add_argument("--count", type=int, default=64, metavar="N", help="how many (default: %(default)s)")
    sample.add_argument("--seed", type=int, default=0, help="decides the latents (default: %(default)s)")

    for command in (train, sample):
        command.add_argument("--device", help="cpu, cuda or cuda:N (default: CUDA when present)")
    return parser
