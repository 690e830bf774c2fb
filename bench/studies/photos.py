"""Time to quality on photographs: five recipes at equal time, on all of CIFAR-10 and on its first 5,000 images."""

from argparse import BooleanOptionalAction, Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import mkdtemp
from time import perf_counter

import torch
from PIL import Image
from torch import nn

from fastgman import Config, Evaluator, Trainer
from fastgman.data.images import Reading
from fastgman.data.labels import load_labels
from fastgman.errors import DivergenceError
from fastgman.models.layers import layers_for
from fastgman.runs.pictures import captioned, grid, png_bytes
from fastgman.utils.devices import CPU, seeded
from fastgman.utils.digests import digest_of
from fastgman.utils.tables import aligned

from ..provenance import code_hash
from ..timing import wait
from ..workloads import TINY, toy
from .common import Row, parser_for, remembered, write_results

SMALL_SET = 5000
TUTORIAL = "tutorial DCGAN"
CONTENDERS = {
    # The recipe of Radford, Metz and Chintala (2016). It runs in fastgman, so it is not slowed by an eager loop.
    TUTORIAL: Config.preset(
        "mod-gan",
        batch_size=100,
        width=256,
        epsilon=0,
        penalty=None,
        lr=2e-4,
        discriminator_lr=None,
        betas=(0.5, 0.999),
        ema=None,
    ),
    "defaults": Config(),
    "photos": Config.preset("photos"),
    "photos, N=1": Config.preset("photos", discriminators=1),
    "photos, classes": Config.preset("photos", conditional=True),
}
_PICTURE_SIDE = 10


def tutorial_discriminator(config: Config, shape: tuple[int, ...]) -> nn.Module:
    """The built-in shape, with batch norm after every convolution but the first."""
    layers, network = layers_for(shape, config.width, config.min_width), nn.Sequential()
    with seeded(config.seed, CPU):
        for index, (inputs, outputs, _) in enumerate(layers):
            network.append(nn.Conv2d(inputs, outputs, 4, 2, 1, bias=index == 0))
            network.extend([nn.BatchNorm2d(outputs)] if index else [])
            network.append(nn.LeakyReLU(0.2))
        _, channels, size = layers[-1]
        return network.extend([nn.Conv2d(channels, 1, size), nn.Flatten(0)])


def train_for(trainer: Trainer, seconds: float) -> float:
    """Take steps for about that long, and return how long they took. Each stretch aims at half of what is left."""
    first, started, count = trainer.steps, perf_counter(), 1
    while True:
        trainer.fit(trainer.steps + count)
        wait()
        spent = perf_counter() - started
        if spent >= seconds:
            return spent
        count = max(int((seconds - spent) / 2 / spent * (trainer.steps - first)), 1)


def scores_over_time(trainer: Trainer, marks: Sequence[float], evaluator: Evaluator, picture: Path) -> Row:
    """The clock counts neither the scoring nor the first step, which compiles the kernels."""
    scores, spent = [], 0.0
    try:
        trainer.fit(1)
        for mark in marks:
            spent += train_for(trainer, mark - spent)
            scores.append({"seconds": spent, "step": trainer.steps} | evaluator.score(trainer.snapshot()))
    except DivergenceError:
        return {"diverged": True, "scores": scores}
    picture.parent.mkdir(parents=True, exist_ok=True)
    picture.write_bytes(png_bytes(grid(trainer.sample(_PICTURE_SIDE**2, seed=0), _PICTURE_SIDE, 1)))
    return {"diverged": False, "scores": scores}


def table_of(runs: list[Row], marks: Sequence[float]) -> list[list[str]]:
    """The distance, as the mean over the seeds and their range."""
    table = [["images", "contender", *(f"{mark:g} s" for mark in marks), "diverged"]]
    for names in dict.fromkeys((run["images"], run["contender"]) for run in runs):
        seeds = [run for run in runs if (run["images"], run["contender"]) == names]
        cells = []
        for index in range(len(marks)):
            # A score's first entry after the seconds and the step is its distance.
            found = [list(run["scores"][index].values())[2] for run in seeds if index < len(run["scores"])]
            cells.append(f"{fmean(found):.1f} ({min(found):.1f} to {max(found):.1f})" if found else "-")
        table.append([f"{names[0]:,}", names[1], *cells, str(sum(run["diverged"] for run in seeds))])
    return table


def _arguments(argv: list[str] | None) -> Namespace:
    parser = parser_for("photos", __doc__)
    add, switch = parser.add_argument, {"action": BooleanOptionalAction, "default": True}
    add("--data", default="cifar10", help="labelled images, as load_images takes them (default: download CIFAR-10)")
    add("--metric", default="timm:inception_v3.tv_in1k", help="default: %(default)s; or timm:local-dir:FOLDER")
    add("--seconds", type=float, nargs="+", default=[10, 20, 40], help="when to score each run (default: 10 20 40)")
    add("--seeds", type=int, default=3, help="default: %(default)s")
    add("--samples", type=int, default=10_000, help="scored against all the real images (default: %(default)s)")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), metavar="NAME", help="default: all")
    add("--small", **switch, help=f"also train on the first {SMALL_SET:,} images")
    add("--mirror", **switch, help="give every contender mirror=True")
    args = parser.parse_args(argv)
    args.seconds.sort()
    if TINY:
        args.seconds, args.samples, args.work = [0.01], 8, Path(mkdtemp())
    return args


def main(argv: list[str] | None = None) -> None:
    args = _arguments(argv)
    data = Reading(args.data, progress=True)
    images, labels = data.images(None), load_labels(data)
    if labels is None and any(CONTENDERS[name].conditional for name in args.contenders):
        raise SystemExit(f"{args.data} has no labels, so give --contenders without those that need classes")
    real_count = args.samples if TINY else len(images)
    evaluator = Evaluator(data, args.metric, count=args.samples, real_count=real_count, progress=True)
    # Runs are remembered, but only for the same code, images and options.
    options = repr([code_hash(), args.metric, args.seconds, args.samples, args.mirror]).encode()
    work = args.work / digest_of(images, torch.tensor(list(options)))[:12]

    def run(count: int, name: str, seed: int, picture: Path) -> Row:
        config = replace(CONTENDERS[name], seed=seed, mirror=args.mirror)
        config = toy(config) if TINY else config
        own = [tutorial_discriminator(config, images.shape[1:])] if name == TUTORIAL else None
        classes = [labels.classes[index] for index in labels.indices[:count].tolist()] if config.conditional else None
        trainer = Trainer(images[:count], config, discriminators=own, labels=classes, progress=False)
        return scores_over_time(trainer, args.seconds, evaluator, picture)

    runs, grids = [], {}
    counts = [len(images), *([SMALL_SET] if args.small and len(images) > SMALL_SET else [])]
    for seed, count, name in product(range(args.seeds), counts, args.contenders):
        path = work / f"{count}-{name}-{seed}.json"
        found = remembered(path, partial(run, count, name, seed, path.with_suffix(".png")))
        runs.append({"images": count, "contender": name, "seed": seed} | found)
        print(runs[-1], flush=True)
        if seed == 0 and count == len(images) and not found["diverged"]:
            grids[name] = Image.open(path.with_suffix(".png"))
            args.results.with_suffix(".png").write_bytes(png_bytes(captioned(list(grids.values()), list(grids))))
        metric = args.metric.partition("local-dir:")[0]  # The file is committed, so it holds no path.
        write_results(args.results, metric=metric, samples=args.samples, mirror=args.mirror, runs=runs)
    print(aligned(table_of(runs, args.seconds)))


if __name__ == "__main__":
    main()
