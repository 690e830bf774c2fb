"""The commands and their flags."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from ..config.settings import BACKENDS, METRICS
from ..utils.version import __version__
from . import commands
from .settings import add_settings

_DATA = (
    "a folder or zip of images; an IDX file or its folder; a CIFAR-10 folder; a .npy or .npz file; or mnist, "
    "fashion-mnist, cifar10, celeba, or demo for 5,000 MNIST digits"
)
_RUN = "a run's folder, or a checkpoint"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="fastgman", description="Train one generator against N discriminators.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[[Namespace], None], usage: str | None = None) -> ArgumentParser:
        about = function.__doc__
        added = subparsers.add_parser(function.__name__, help=about, description=about, usage=usage, allow_abbrev=False)
        added.set_defaults(command=function)
        return added

    train = command(commands.train, "fastgman train [DATA] [--out DIR] [--steps N] [--SETTING VALUE ...]")
    _add_training(train, "the run's folder (default: runs/ and DATA's name)")
    train.add_argument("--keep-every", type=int, metavar="N", help="also keep a checkpoint for every N steps")
    train.add_argument("--tensorboard", action="store_true", help="also write the metrics for TensorBoard")

    sample = command(commands.sample)
    sample.add_argument("run", type=Path, metavar="RUN", help=_RUN)
    forms = "a .png for a grid, a .npy for an array, or a folder for single pictures (default: a grid in RUN/samples)"
    sample.add_argument("--out", metavar="PATH", help=forms)
    sample.add_argument("--count", type=int, metavar="N", help="how many samples (default: 64) or walks (default: 8)")
    sample.add_argument("--interpolate", type=int, metavar="FRAMES", help="walk from each latent to the next")

    export = command(commands.export)
    export.add_argument("run", type=Path, metavar="RUN", help=_RUN)
    export.add_argument("--out", type=Path, metavar="FILE", help="a .pt2 or .onnx file (default: RUN/generator.pt2)")

    evaluate = command(commands.evaluate)
    evaluate.add_argument("run", metavar="RUN", help=f"{_RUN}, or a set of images")
    evaluate.add_argument(
        "--count", type=int, metavar="N", help="images to score (default: 50,000 for inception, else 10,000)"
    )
    _add_scoring(evaluate)

    compare = command(commands.compare)
    compare.add_argument("runs", nargs="+", metavar="RUN", help="runs that differ only in their seed form one variant")
    compare.add_argument(
        "--count", type=int, default=1000, metavar="N", help="real and fake images (default: %(default)s)"
    )
    compare.add_argument("--out", metavar="FILE", help="also write the table as .json or .csv")

    sweep = command(commands.sweep, "fastgman sweep [DATA] --variants VARIANT ... [--seeds N] [--SETTING VALUE ...]")
    variant = "presets and settings joined by commas, such as gman-0,discriminators=2,dropout=0.3:0.7"
    sweep.add_argument("--variants", nargs="+", required=True, metavar="VARIANT", help=variant)
    sweep.add_argument("--seeds", type=int, default=3, metavar="N", help="how many, from --seed (default: %(default)s)")
    sweep.add_argument("--side-by-side", type=int, metavar="N", help="runs at a time (default: 8 on a GPU, else 1)")
    _add_training(sweep, "the sweep's folder (default: runs/ and DATA's name with -sweep)")

    doctor = command(commands.doctor, "fastgman doctor [--channels N] [--afresh] [--json] [--SETTING VALUE ...]")
    doctor.add_argument("--channels", type=int, choices=(1, 3, 4), default=1, help="of the images (default: 1)")
    doctor.add_argument("--afresh", action="store_true", help="forget this device's plan, and try each op again")
    doctor.add_argument("--json", action="store_true", help="print JSON, with each op's whole signature")
    add_settings(doctor)

    for each in (evaluate, compare):
        each.add_argument("--data", required=True, metavar="DATA", help=_DATA)
    for each in (train, evaluate, compare, sweep):
        each.add_argument("--skip-bad", action="store_true", help="leave out images that cannot be read")
    for each in (sample, evaluate, compare):
        each.add_argument("--seed", type=int, default=0, help="decides the latents (default: %(default)s)")
    for each in (train, sample, evaluate, compare, sweep, doctor):
        each.add_argument("--device", help="cpu, cuda or cuda:N (default: CUDA when present)")
    return parser


def _add_training(command: ArgumentParser, out: str) -> None:
    command.add_argument("data", nargs="?", metavar="DATA", help=f"{_DATA} (default: demo)")
    command.add_argument("--out", type=Path, metavar="DIR", help=out)
    command.add_argument("--steps", type=int, default=2000, metavar="N", help="steps in all (default: %(default)s)")
    command.add_argument("--channels", type=int, choices=(1, 3, 4), help="convert to grey, RGB or RGBA")
    command.add_argument("--evaluate-every", type=int, metavar="N", help="score every N steps, and keep the best")
    _add_scoring(command)
    command.add_argument("--backend", choices=BACKENDS, default="auto", help="what computes the step (default: auto)")
    command.add_argument("--no-progress", dest="progress", action="store_false", help="show no progress bar")
    add_settings(command)


def _add_scoring(command: ArgumentParser) -> None:
    metric = "inception: FID, Inception score and KID; classifier: scores from the data's labels; auto: by the labels"
    command.add_argument("--metric", choices=METRICS, default="auto", help=metric)
    command.add_argument("--inception-weights", metavar="FILE", help="a local copy of torch-fidelity's weights")
