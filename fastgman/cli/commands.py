"""What each command does. Its docstring is its help. Each imports torch only once its arguments have been checked."""

import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import fastgman

from ..config.rules import OFF, integer
from ..config.settings import TRAINING_COUNT
from ..utils.run_files import GRIDS, PICTURE
from .settings import config_of
from .torchrun import joined

_USUAL_SIDE = 32


def train(args: Namespace) -> None:
    """Train a run, or go on with one."""
    config, out = config_of(args), args.out or Path("runs", _name_of(args.data))
    integer(0).check("--steps", args.steps)
    every = {name: (integer(1) | OFF).check(name, getattr(args, name)) for name in ("keep_every", "evaluate_every")}
    data = _reading(args)
    options = {name: getattr(args, name) for name in ("device", "backend", "progress", "tensorboard")}
    with joined(args.device) as speaks:
        evaluator = _evaluator(args, data) if args.evaluate_every and speaks else None
        steps = fastgman.Trainer(data, config, out, **options).fit(args.steps, **every, evaluator=evaluator).steps
    if speaks:
        print(f"{out} is at step {steps:,}. Its samples are in {out / PICTURE}")


def sweep(args: Namespace) -> None:
    """Train variants with several seeds each, and write a report."""
    variants = {variant: config_of(args, variant) for variant in args.variants}
    data, out = _reading(args), args.out or Path("runs", f"{_name_of(args.data)}-sweep")
    asked = args.metric != "auto" or args.inception_weights or args.evaluate_every
    names = ("steps", "seeds", "evaluate_every", "side_by_side", "device", "backend", "progress")
    with joined(args.device) as speaks:
        evaluator = _evaluator(args, data) if asked else None
        result = fastgman.sweep(
            data, variants, out, evaluator=evaluator, **{name: getattr(args, name) for name in names}
        )
    if speaks:
        for path, why in result.diverged.items():
            print(f"{path}: {why}")
        print(*([result.table] if result.table else []), f"The report is {result.report}", sep="\n")


def sample(args: Namespace) -> None:
    """Draw samples from a run."""
    frames = (integer(2) | OFF).check("--interpolate", args.interpolate)
    from ..runs.sample_files import write_samples

    run = fastgman.load(args.run, device=args.device)
    count = (8 if frames else 64) if args.count is None else args.count
    batches, total = run.batches(count, args.seed, between=frames), count * (frames or 1)
    name = f"step-{run.steps:07d}-seed-{args.seed}-count-{count}{f'-between-{frames}' if frames else ''}.png"
    where = write_samples(batches, total, args.out or str(_folder_of(args.run) / GRIDS / name), frames)
    print(f"{total:,} samples are in {where}")


def export(args: Namespace) -> None:
    """Write a run's generator for use without fastgman."""
    out = args.out or _folder_of(args.run) / "generator.pt2"
    fastgman.load(args.run, device="cpu").export(out)
    print(f"The generator is in {out}")


def evaluate(args: Namespace) -> None:
    """Score a run's samples against real images, and print the scores as JSON."""
    options = {name: getattr(args, name) for name in ("count", "seed", "inception_weights", "device")}
    print(json.dumps(fastgman.evaluate(args.run, _reading(args), args.metric, progress=True, **options), indent=1))


def compare(args: Namespace) -> None:
    """Print the GMAM table of some runs."""
    from ..evaluation.table import check_table_path

    out = args.out and check_table_path(args.out)
    table = fastgman.compare(args.runs, _reading(args), count=args.count, seed=args.seed, device=args.device)
    print(table)
    if out:
        table.write(out)


def doctor(args: Namespace) -> None:
    """Show the device, the versions, and what runs each op of a step."""
    config = config_of(args)
    from ..models.spec import RunSpec
    from ..utils.devices import choose_device
    from .doctor import as_text, examine

    side = config.image_size or _USUAL_SIDE
    report = examine(RunSpec(config, (args.channels, side, side)), choose_device(args.device), args.afresh)
    print(json.dumps(report, indent=1) if args.json else as_text(report))


def _reading(args: Namespace) -> Any:
    from ..data.images import Reading

    progress = vars(args).get("progress", True) and os.environ.get("RANK", "0") == "0"
    return Reading(args.data, vars(args).get("channels"), args.skip_bad, progress)


def _evaluator(args: Namespace, data: Any) -> Any:
    options = {"inception_weights": args.inception_weights, "device": args.device, "count": TRAINING_COUNT}
    return fastgman.Evaluator(data, args.metric, **options)


def _name_of(data: str | None) -> str:
    return "digits" if data is None else Path(data).resolve().name.partition(".")[0] or "data"


def _folder_of(run: Path) -> Path:
    return run if run.is_dir() else run.parent
