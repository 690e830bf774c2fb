"""The command line. Flags and their help come from Config, which also checks their values."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .config import BACKENDS, Config
from .errors import FastgmanError
from .presets import PRESETS
from .rules import OFF, integer
from .run_files import GRIDS, PICTURE
from .version import __version__

_WORDS = {"none": None, "true": True, "false": False}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: tqdm.write(f"fastgman: {message}", sys.stderr)
            args.command(args)
    except (FastgmanError, OSError) as error:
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
    (integer(1) | OFF).check("keep_every", args.keep_every)
    out = args.out or Path(
        "runs", (Path(args.data).resolve().name.partition(".")[0] or "data") if args.data is not None else "digits"
    )

    from .data.images import load_images
    from .trainer import Trainer

    data = args.data
    if args.channels or args.skip_bad:
        data = load_images(data, config.image_size, args.channels, skip_bad=args.skip_bad, progress=args.progress)
    options = {name: getattr(args, name) for name in ("device", "backend", "progress", "tensorboard")}
    trainer = Trainer(data, config, out, **options).fit(args.steps, keep_every=args.keep_every)
    print(f"{out} is at step {trainer.steps:,}. Its samples are in {out / PICTURE}")


def _sample(args: argparse.Namespace) -> None:
    from .runs.loading import load
    from .runs.sample_files import write_samples

    frames = (integer(2) | OFF).check("--interpolate", args.interpolate)
    run = load(args.run, device=args.device)
    count = (8 if frames else 64) if args.count is None else args.count
    batches = run.batches(count, args.seed, between=frames)
    name = f"step-{run.steps:07d}-seed-{args.seed}-count-{count}{f'-between-{frames}' if frames else ''}.png"
    total = count * (frames or 1)
    where = write_samples(batches, total, args.out or str(_folder_of(args.run) / GRIDS / name), frames)
    print(f"{total:,} samples are in {where}")


def _export(args: argparse.Namespace) -> None:
    from .runs.loading import load

    out = args.out or _folder_of(args.run) / "generator.pt2"
    load(args.run, device="cpu").export(out)
    print(f"The generator is in {out}")


def _folder_of(run: Path) -> Path:
    return run if run.is_dir() else run.parent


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
        "data", nargs="?", metavar="DATA",
        help="a folder or zip of images; an IDX file or its folder; a CIFAR-10 folder; a .npy or .npz file; or mnist, "
        "fashion-mnist, cifar10 or celeba (default: 5,000 MNIST digits)",
    )  # fmt: skip
    train.add_argument("--out", type=Path, metavar="DIR", help="the run's folder (default: runs/ and DATA's name)")
    train.add_argument("--steps", type=int, default=2000, metavar="N", help="steps in all (default: %(default)s)")
    train.add_argument(
        "--preset", nargs="+", action="extend", default=[], metavar="NAME",
        help=f"stacked from left to right, under the settings: {', '.join(PRESETS)}",
    )  # fmt: skip
    train.add_argument("--channels", type=int, choices=(1, 3, 4), help="convert to grey, RGB or RGBA")
    train.add_argument("--skip-bad", action="store_true", help="leave out images that cannot be read")
    train.add_argument("--keep-every", type=int, metavar="N", help="also keep a checkpoint for every N steps")
    train.add_argument("--tensorboard", action="store_true", help="also write the metrics for TensorBoard")
    train.add_argument("--backend", choices=BACKENDS, default="auto", help="what computes the step (default: auto)")
    train.add_argument("--no-progress", dest="progress", action="store_false", help="show no progress bar")
    settings = train.add_argument_group("settings")
    for setting in fields(Config):
        meaning, allowed = setting.metadata["meaning"], setting.metadata["rule"].allowed
        settings.add_argument(
            "--" + setting.name.replace("_", "-"), nargs="*" if isinstance(setting.default, bool) else "+",
            default=argparse.SUPPRESS, metavar="VALUE", help=f"{meaning}: {allowed} (default: {setting.default})",
        )  # fmt: skip

    sample = commands.add_parser("sample", help="draw samples from a run", allow_abbrev=False)
    sample.set_defaults(command=_sample)
    sample.add_argument(
        "--out", metavar="PATH",
        help="a .png for a grid, a .npy for an array, or a folder for single pictures (default: a grid in RUN/samples)",
    )  # fmt: skip
    sample.add_argument("--count", type=int, metavar="N", help="how many samples (default: 64) or walks (default: 8)")
    sample.add_argument("--seed", type=int, default=0, help="decides the latents (default: %(default)s)")
    sample.add_argument("--interpolate", type=int, metavar="FRAMES", help="walk from each latent to the next")

    export = commands.add_parser("export", help="write a run's generator for use without fastgman", allow_abbrev=False)
    export.set_defaults(command=_export)
    export.add_argument("--out", type=Path, metavar="FILE", help="a .pt2 or .onnx file (default: RUN/generator.pt2)")

    for command in (sample, export):
        command.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or a checkpoint")
    for command in (train, sample):
        command.add_argument("--device", help="cpu, cuda or cuda:N (default: CUDA when present)")
    return parser
