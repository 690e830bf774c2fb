"""The experiments of the GMAN paper, under its own recipe: the GMAM table, the steady state and λ."""

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastgman import Config, Evaluator, compare, load
from fastgman.config.settings import METRICS
from fastgman.data.images import Reading
from fastgman.data.labels import load_labels
from fastgman.evaluation.curves import training_lines
from fastgman.runs.charts import chart

from .common import SCORED, parser_for, trained, write_results

SETS = {"mnist": (128, 12_000), "cifar10": (256, 24_000), "celeba": (256, 24_000)}  # width and steps
ENSEMBLES = ("gman-0", "gman-1", "gman-max", "gman-star", "f-boost", "p-boost")


def paper(variant: str, discriminators: int, images: int | None = 100, **settings: object) -> Config:
    """With `images` real images a step in all, or with None the authors' 100 for each discriminator."""
    config = Config.preset("paper", variant, discriminators=discriminators, **settings)
    batch_size = images // config.batches if images else config.batch_size
    return Config.preset("paper", variant, discriminators=discriminators, batch_size=batch_size, **settings)


def variants(full: bool, images: int | None, width: int) -> dict[str, Config]:
    """With one discriminator every soft mean is the GAN."""
    pairs = [("gan", 1), ("mod-gan", 1), *((name, 2) for name in (ENSEMBLES if full else ["gman-star"]))]
    pairs += [(name, 5) for name in ENSEMBLES]
    return {f"{name},N={count}": paper(name, count, images, width=width, image_size=32) for name, count in pairs}


def experiment(args: Namespace, images: int | None, folder: Path, figures: str) -> dict[str, Any]:
    width, full_steps = SETS[args.set]
    data, steps = Reading(args.data or args.set), args.steps or (full_steps if args.full else full_steps // 2)
    scored = args.metric != "auto" or load_labels(data) is not None
    evaluator = Evaluator(data, args.metric, count=SCORED) if scored else None
    seeds, configs = range(args.seeds or (5 if args.full else 1)), variants(args.full, images, args.width or width)
    # A booster's discriminators each see all the images, which takes several times as long.
    boosters = {} if args.full else {name: config for name, config in configs.items() if config.boosts}
    rows, result = trained(
        data, {n: c for n, c in configs.items() if n not in boosters}, folder, steps, seeds, evaluator, scorings=6
    )
    if boosters:
        rows += trained(data, boosters, folder / "boosters", steps // 2, seeds, evaluator, scorings=3)[0]

    runs = {name: [load(path) for path in paths] for name, paths in result.runs.items() if paths}
    _, lams, steady = training_lines(result.runs)
    learned = {
        name: line for name, line in lams.items() if configs[name].learns_lam and configs[name].discriminators > 1
    }
    by_count = {name: line for name, line in steady.items() if configs[name].learns_lam and "mod" not in name}
    for lines, label, file in ((learned, "λ", "lam"), (by_count, "deviation of F", "steady")):
        if lines:
            png = chart(lines, list(runs), "step", label, log=file == "steady")
            args.results.with_name(f"{args.results.stem}{figures}-{file}.png").write_bytes(png)
    # The paper's own table has no boosters, and one size of ensemble.
    published = {name: each for name, each in runs.items() if "boost" not in name and "N=2" not in name}
    table = compare(published, data)
    print(table)
    return {
        "runs": rows,
        "gmam": asdict(table),
        "gmam_of_all": result.table and {name: asdict(score) for name, score in result.table.scores.items()},
        "lam": {name: [line.x[::4].tolist(), line.y[::4].tolist()] for name, line in learned.items()},
        "steadiness": {name: [line.x[::2].tolist(), line.y[::2].tolist()] for name, line in steady.items()},
    }


def main(argv: list[str] | None = None) -> None:
    parser = parser_for("paper", __doc__, has_full_size=True)
    parser.add_argument("--set", choices=SETS, default="mnist", help="which of the paper's sets (default: mnist)")
    parser.add_argument("--data", help="a copy of that set (default: download it)")
    parser.add_argument("--metric", choices=METRICS, default="auto", help="of the quality scores")
    parser.add_argument("--steps", type=int, help="default: half of the paper's, or all at full size")
    parser.add_argument("--seeds", type=int, help="default: 1, or 5 at full size")
    parser.add_argument("--width", type=int, help="default: the paper's")
    args = parser.parse_args(argv)
    if args.set != "mnist" and args.results == parser.get_default("results"):
        args.results = args.results.with_stem(f"study-paper-{args.set}")
    results = experiment(args, 100, args.work / args.set, "")
    if args.full:
        results["with_100_images_each"] = experiment(args, None, args.work / f"{args.set}-100-each", "-100-each")
    write_results(args.results, set=args.set, **results)


if __name__ == "__main__":
    main()
