"""Go on with a run, on its own data and with its own settings."""

import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fastgman

from ...config.settings import BACKENDS
from ...errors import RunError, SettingError
from .. import flags
from ..torchrun import joined
from .train import add_saving, check_counts, say_where

if TYPE_CHECKING:
    from ...data.images import Reading


def add_flags(command: ArgumentParser) -> None:
    command.usage = "fastgman resume RUN [--steps N]"
    command.epilog = "Whatever is left out stays as it was when the run was last started."
    command.add_argument("run", type=Path, metavar="RUN", help="a run's folder")
    command.add_argument("--steps", type=int, metavar="N", help="steps in all")
    command.add_argument("--data", metavar="DATA", help="the same images, if they have moved or RUN does not name them")
    flags.add_channels(command)
    flags.add_reading(command)
    add_saving(command)
    flags.add_evaluate_every(command)
    flags.add_scoring(command)
    command.add_argument("--device", help="cpu, cuda or cuda:N")
    command.add_argument("--backend", choices=BACKENDS, help="what computes the step")
    flags.add_progress(command)


def run(args: Namespace) -> None:
    check_counts(args)
    from ...distributed.group import Group
    from ...utils.devices import present_devices

    with joined(args.device) as speaks:
        group = Group()
        with group.together():
            recipe = _recipe(args) if speaks else {}  # only rank 0 needs to see the folder
        recipe = group.broadcast(recipe)
        options = recipe.get("trainer", {})
        if options.get("device") not in (present_devices() if group.alone else ["cpu"]):
            options.pop("device", None)  # the run has moved, or each rank takes its own GPU
        options |= _given(args, "device", "backend", "tensorboard")
        data = _reading(recipe["data"], args.progress and speaks)
        trainer = fastgman.Trainer(data, None, args.run, progress=args.progress, **options)
        with group.together():
            fit = recipe["fit"] | (_scoring(args, recipe, data, trainer) if speaks else {})
        trainer.fit(**fit)
    if speaks:
        say_where(args.run, trainer.steps)


def _recipe(args: Namespace) -> dict[str, Any]:
    """What the folder keeps, with the flags on top."""
    from ...runs.recipe import data_of, described, read_recipe
    from ...runs.resuming import way_back

    if args.run.is_file():
        raise RunError(f"{args.run} is a file; give the run's folder, or start a new run from it with --init-from")
    try:
        saved = fastgman.load(args.run, device="cpu")
    except RunError as error:
        raise RunError(f"{error}{way_back(args.run)}") from error
    if own := " and ".join(saved.spec.own_networks):
        raise RunError(
            f"{args.run} was trained with its own {own}, and a checkpoint holds no code; "
            "resume it from Python, with Trainer(data, None, out, ...)"
        )
    recipe = read_recipe(args.run.expanduser())
    data = (recipe.get("data") or {}) | {"source": args.data} if args.data else described(data_of(saved))
    recipe["data"] = (data or {}) | _given(args, "channels", "skip_bad", "value_range")
    recipe["fit"] = recipe.get("fit", {}) | _given(args, "steps", "keep_every", "evaluate_every")
    if "steps" not in recipe["fit"]:
        raise SettingError(f"{args.run} is at step {saved.steps:,}, and does not record how far to go; give --steps")
    return recipe


def _scoring(args: Namespace, recipe: dict[str, Any], data: "Reading", trainer: Any) -> dict[str, Any]:
    """The evaluator for `fit`, unless its default is the one."""
    kept = recipe.get("evaluator")
    if not recipe["fit"].get("evaluate_every"):
        return {}
    if args.metric != "auto" or args.inception_weights:
        return {"evaluator": flags.evaluator_of(args, data)}
    if kept and kept["data"]:
        real = data if kept["data"] == "own" else _reading(kept["data"], False)
        return {"evaluator": fastgman.Evaluator(real, **kept["options"], device=trainer.device)}
    if kept and not args.evaluate_every:  # another measure would replace the best checkpoint
        warnings.warn(f"{args.run} goes on without scores, since its evaluator exists only in Python", stacklevel=1)
        return {"evaluate_every": None}
    return {}


def _reading(keywords: dict[str, Any], progress: bool) -> "Reading":
    from ...data.images import Reading

    return Reading(**keywords, progress=progress)


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None and value is not False}
