"""Three short runs on MNIST: whether classes are obeyed, and what translation does for 300 digits."""

from dataclasses import replace

from fastgman import Config, Evaluator, Trainer
from fastgman.data.images import Reading
from fastgman.runs.pictures import captioned, grid, png_bytes

from .common import SCORED, parser_for, write_results

FEW_DIGITS = 300
FEW = Config(batch_size=32, split_batch=False, lr=1e-3, discriminator_lr=1e-3, penalty="r1", penalty_weight=0.03)
_SIDE = 10  # of each grid of samples, in which a conditional run has a row for each class


def main(argv: list[str] | None = None) -> None:
    parser = parser_for("small_data", __doc__)
    parser.add_argument("--mnist", default="mnist", help="a copy of MNIST with its labels (default: download it)")
    parser.add_argument(
        "--steps", type=int, default=3000, help="on 300 digits; the conditional run takes half (default: %(default)s)"
    )
    args = parser.parse_args(argv)
    mnist = Reading(args.mnist)
    few = mnist.images(None)[:FEW_DIGITS]
    plans = {
        "conditional": (mnist, Config(conditional=True), args.steps // 2),
        "300 digits": (few, FEW, args.steps),
        "300 digits, translation": (few, replace(FEW, augment="translation"), args.steps),
    }

    evaluator = Evaluator(mnist, "classifier", count=SCORED)
    rows, grids = [], []
    for name, (data, config, steps) in plans.items():
        run = Trainer(data, config, args.work / name).fit(steps).snapshot()
        rows.append({"variant": name, "steps": steps} | evaluator.score(run))
        print(rows[-1], flush=True)
        labels = [label for label in run.classes for _ in range(_SIDE)] or None
        grids.append(grid(run.sample(_SIDE**2, seed=0, label=labels), _SIDE, 1))
    args.results.with_suffix(".png").write_bytes(png_bytes(captioned(grids, list(plans))))
    write_results(args.results, runs=rows)


if __name__ == "__main__":
    main()
