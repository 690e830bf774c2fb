"""The flags that several commands share, and what those flags stand for."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

import fastgman

from ..config.settings import BACKENDS, METRIC, TRAINING_COUNT
from ..errors import SettingError
from .settings import add_settings

DATA = (
    "a folder, zip or tar of images; a .npy, .npz, HDF5, parquet, IDX or pixel CSV file; a CIFAR folder; or mnist, "
    "fashion-mnist, cifar10, celeba, or demo for 5,000 MNIST digits"
)
RUN = "a run's folder, or a checkpoint"


def add_device(command: ArgumentParser) -> None:
    command.add_argument("--device", help="cpu, cuda or cuda:N (default: CUDA when present)")


def add_seed(command: ArgumentParser) -> None:
    command.add_argument("--seed", type=int, default=0, help="decides the latents (default: %(default)s)")


def add_overwrite(command: ArgumentParser) -> None:
    command.add_argument("--overwrite", action="store_true", help="replace a file that this command did not write")


def add_progress(command: ArgumentParser) -> None:
    command.add_argument("--no-progress", dest="progress", action="store_false", help="show no progress bar")


def add_evaluate_every(command: ArgumentParser) -> None:
    command.add_argument("--evaluate-every", type=int, metavar="N", help="score every N steps, and keep the best")


def add_channels(command: ArgumentParser) -> None:
    command.add_argument("--channels", type=int, choices=(1, 3, 4), help="convert to grey, RGB or RGBA")


def add_reading(command: ArgumentParser) -> None:
    command.add_argument("--skip-bad", action="store_true", help="leave out images that cannot be read")
    command.add_argument(
        "--value-range",
        type=float,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="the pixel values that mean black and white, such as 0 4095 (default: taken from the data)",
    )


def add_real_data(command: ArgumentParser) -> None:
    """The flags of the commands that judge saved runs."""
    command.add_argument("--data", metavar="DATA", help=f"{DATA} (default: what the run was trained on)")
    add_reading(command)


def real_data_of(args: Namespace) -> Any:
    from ..evaluation.subjects import OWN_DATA

    if args.data is None and (args.skip_bad or args.value_range):
        raise SettingError("--skip-bad and --value-range need --data; a run's own data are read as in its training")
    return OWN_DATA if args.data is None else reading_of(args)


def _metric(word: str) -> str:
    if not METRIC.accepts(word):
        raise ArgumentTypeError(f"must be {METRIC.allowed}; got {word!r}")
    return word


def add_scoring(command: ArgumentParser) -> None:
    metric = (
        "inception for FID, the Inception score and KID; timm:NAME for a distance in that model's features; "
        "classifier for scores from the data's labels; or auto: classifier if there are labels, else inception"
    )
    command.add_argument("--metric", type=_metric, default="auto", metavar="METRIC", help=metric)
    command.add_argument("--inception-weights", metavar="FILE", help="a local copy of torch-fidelity's weights")


def add_training(command: ArgumentParser, out: str) -> None:
    """The flags of `train` and `sweep`. `out` is the help of --out."""
    command.add_argument("data", nargs="?", metavar="DATA", help=f"{DATA} (default: demo)")
    command.add_argument("--out", type=Path, metavar="DIR", help=out)
    command.add_argument("--steps", type=int, default=2000, metavar="N", help="steps in all (default: %(default)s)")
    add_channels(command)
    add_reading(command)
    add_evaluate_every(command)
    add_scoring(command)
    add_device(command)
    command.add_argument("--backend", choices=BACKENDS, default="auto", help="what computes the step (default: auto)")
    add_progress(command)
    add_settings(command)


def reading_of(args: Namespace) -> Any:
    from ..data.images import Reading

    progress = vars(args).get("progress", True) and os.environ.get("RANK", "0") == "0"
    return Reading(args.data, vars(args).get("channels"), args.skip_bad, progress, args.value_range)


def evaluator_of(args: Namespace, data: Any) -> Any:
    """The evaluator for scores during training."""
    options = {"inception_weights": args.inception_weights, "device": args.device, "count": TRAINING_COUNT}
    return fastgman.Evaluator(data, args.metric, **options)


def name_of(data: str | None) -> str:
    """What a run on this data is called by default."""
    return "digits" if data is None else Path(data).resolve().name.partition(".")[0] or "data"


def folder_of(run: Path) -> Path:
    return run if run.is_dir() else run.parent
