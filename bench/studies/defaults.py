"""Choosing the defaults: screen changes to a trial recipe with one seed, confirm with three, and race the winner."""

from collections.abc import Sequence
from dataclasses import replace
from math import log
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from fastgman import Config, Evaluator, Trainer
from fastgman.data.images import Reading
from fastgman.utils.devices import choose_device
from fastgman.utils.tables import aligned

from .common import SCORED, Row, parser_for, remembered, step_seconds, trained, write_results
from .recipes import TRIAL
from .tutorial import TutorialDcgan

Changes = dict[str, Any]

IMAGES = 150_000  # real ones, in each run
GOAL = 0.75  # of the trial recipe's distance
CHOSEN: Changes = {"penalty": "r1", "lr": 3e-3, "discriminator_lr": 1e-3, "betas": (0.0, 0.9)}
_ALONE: Changes = {"discriminators": 1, "batch_size": 100}
_R1: Changes = {"penalty": "r1", "lr": 2e-3}

# One change at a time, and then mixtures of those that helped.
_ON_BOTH: list[Changes] = [
    {"lr": 2e-3},
    {"lr": 5e-4, "discriminator_lr": 1e-3},
    {"penalty": "r1"},
    _R1,
    _R1 | {"betas": (0.0, 0.9)},
    _R1 | {"lr": 3e-3, "discriminator_lr": 1e-3},
]
_ON_MNIST: list[Changes] = [
    {"discriminator_lr": 2e-3},
    {"lr": 3e-3, "discriminator_lr": 1e-3},
    {"betas": (0.5, 0.99)},
    {"init": "normal"},
    {"dropout": 0.1},
    {"batch_size": 10},
    {"split_batch": False, "batch_size": 50},
    {"ema": 0.1},
    _R1 | {"penalty_weight": 1.0},
    _R1 | {"penalty_weight": 0.03, "ema": 0.025},
    _R1 | {"penalty": "r1+r2", "penalty_weight": 0.03, "ema": 0.025},
    _R1 | {"batch_size": 10},
    _R1 | {"update": "alternating"},
]


class ImageSet(NamedTuple):
    data: Reading
    evaluator: Evaluator
    folder: Path

    @classmethod
    def of(cls, source: str, folder: Path) -> "ImageSet":
        data = Reading(source)
        return cls(data, Evaluator(data, count=SCORED), folder)

    def runs(self, name: str, config: Config, steps: int, seeds: Sequence[int]) -> list[Row]:
        return trained(self.data, {name: config}, self.folder / name, steps, seeds, self.evaluator, scorings=5)[0]

    def tried(self, changes: Changes, images: int, seeds: Sequence[int]) -> list[Row]:
        config = replace(TRIAL, **changes)
        return self.runs(name_of(changes), config, images // config.images_per_step, seeds)


def name_of(changes: Changes) -> str:
    return ",".join(f"{name}={value}" for name, value in sorted(changes.items())).replace(" ", "") or "trial"


def distances(rows: list[Row], changes: Changes) -> list[float]:
    return [
        row["scores"][-1]["classifier_distance"] for row in rows if row["variant"] == name_of(changes) and row["scores"]
    ]


def steps_to(goal: float, scores: list[Row]) -> float | None:
    """Between the two scores around it, the distance is taken to fall exponentially."""
    for before, after in zip([None, *scores], scores, strict=False):
        if (reached := after["classifier_distance"]) <= goal:
            if before is None:
                return after["step"]
            share = log(before["classifier_distance"] / goal) / log(before["classifier_distance"] / reached)
            return before["step"] + share * (after["step"] - before["step"])
    return None


def tutorial_scores(mnist: ImageSet, steps: int) -> list[Row]:
    def train() -> list[Row]:
        dcgan, scores = TutorialDcgan(mnist.data.images(None), choose_device(None)), []
        for step in range(1, steps + 1):
            dcgan.step()
            if step % max(steps // 10, 1) == 0:
                scores.append({"step": step} | mnist.evaluator.score_images(dcgan.sample(SCORED)))
        return scores

    return remembered(mnist.folder / f"tutorial-{steps}.json", train)


def race(mnist: ImageSet, ours: list[Row], goal: float, paper_steps: int, tutorial_steps: int) -> list[Row]:
    """Each contender's seconds to the goal: its steps to it, times what a step takes."""
    curves = [("defaults", row["scores"]) for row in ours]
    curves += [("paper", mnist.runs("paper", Config.preset("paper"), paper_steps, [0])[0]["scores"])]
    curves += [("tutorial DCGAN", tutorial_scores(mnist, tutorial_steps))]
    configs = {"defaults": Config(), "paper": Config.preset("paper")}
    steps = {name: Trainer(mnist.data, config, progress=False).step for name, config in configs.items()}
    times = step_seconds(steps | {"tutorial DCGAN": TutorialDcgan(mnist.data.images(None), choose_device(None)).step})
    return [
        {
            "contender": name,
            "step_seconds": times[name],
            "seconds_to_goal": (reached := steps_to(goal, scores)) and reached * times[name],
            "seconds_trained": scores[-1]["step"] * times[name],
            "distances": {each["step"]: each["classifier_distance"] for each in scores},
        }
        for name, scores in curves
        if scores
    ]


def main(argv: list[str] | None = None) -> None:
    parser = parser_for("defaults", __doc__)
    parser.add_argument("--mnist", default="mnist", help="a copy of MNIST with its labels (default: download it)")
    parser.add_argument("--cifar", default="cifar10", help="CIFAR-10, or a labelled part of it (default: download it)")
    parser.add_argument("--images", type=int, default=IMAGES, help="real images in each run (default: %(default)s)")
    args = parser.parse_args(argv)
    sets = {name: ImageSet.of(getattr(args, name), args.work / name) for name in ("mnist", "cifar")}

    runs: dict[str, list[Row]] = {}
    for name, images in sets.items():
        everything = args.full or name == "mnist"
        confirmed = [{}, CHOSEN, *([_ALONE, CHOSEN | _ALONE] if everything else [])]
        screened = _ON_BOTH + _ON_MNIST * everything
        runs[name] = [row for each in confirmed for row in images.tried(each, args.images, range(3))]
        runs[name] += [row for each in screened for row in images.tried(each, args.images, [0])]
        print(
            aligned(
                [
                    [name, name_of(each), " ".join(f"{d:.1f}" for d in distances(runs[name], each))]
                    for each in confirmed + screened
                ]
            )
        )

    goal, ours = (
        GOAL * fmean(distances(runs["mnist"], {})),
        [row for row in runs["mnist"] if row["variant"] == name_of(CHOSEN)],
    )
    lengths = (max(steps * args.images // IMAGES, 1) for steps in ((24_000, 10_000) if args.full else (3000, 1200)))
    raced = race(sets["mnist"], ours, goal, *lengths)
    print(*raced, sep="\n")
    write_results(args.results, images=args.images, goal=goal, race=raced, **runs)


if __name__ == "__main__":
    main()
