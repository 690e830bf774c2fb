"""Where several discriminators pay: 1, 5 and 16 at equal wall time on stacked MNIST, with good and bad rates."""

from dataclasses import replace

from fastgman import Config, Trainer, load_images
from fastgman.data.images import Reading
from fastgman.data.labels import load_labels
from fastgman.utils.tables import aligned

from .common import parser_for, remembered, step_seconds, trained, write_results
from .stacked_mnist import ModeCounter, stacked

COUNTS, IMAGES_IN_A_STEP, TOO_HIGH = (1, 5, 16), 100, 10
SAMPLES = 26_000  # as in PacGAN (Lin et al., 2018)


def configs() -> dict[int, dict[str, Config]]:
    usual = {count: Config(discriminators=count, batch_size=IMAGES_IN_A_STEP // count) for count in COUNTS}
    return {
        count: {
            "default rates": config,
            "both rates too high": replace(config, lr=TOO_HIGH * config.lr, discriminator_lr=TOO_HIGH * config.lr / 3),
            "discriminators' rate too high": replace(config, discriminator_lr=TOO_HIGH * config.lr / 3),
        }
        for count, config in usual.items()
    }


def main(argv: list[str] | None = None) -> None:
    parser = parser_for("several", __doc__, has_full_size=True)
    parser.add_argument("--mnist", default="mnist", help="a copy of MNIST with its labels (default: download it)")
    parser.add_argument("--seconds", type=float, help="of training for each run (default: 90, or 30 on a GPU)")
    parser.add_argument("--seeds", type=int, help="default: 2, or 10 at full size")
    parser.add_argument("--samples", type=int, default=SAMPLES, help="to count the modes in (default: %(default)s)")
    args = parser.parse_args(argv)
    seconds, seeds = args.seconds or (30 if args.full else 90), range(args.seeds or (10 if args.full else 2))
    digits, plans = load_images(args.mnist), configs()
    counter, images = ModeCounter(digits, load_labels(args.mnist).indices, args.samples), stacked(digits)

    def timed() -> dict[str, float]:
        return step_seconds({str(n): Trainer(images, plans[n]["default rates"], progress=False).step for n in COUNTS})

    times, runs = remembered(args.work / "step-seconds.json", timed), []
    for count, variants in plans.items():
        steps = max(round(seconds / times[str(count)]), 1)
        rows, _ = trained(Reading(images), variants, args.work / f"N={count}", steps, seeds, counter, scorings=1)
        runs += [{"discriminators": count} | row for row in rows]

    table = [["N", "rates", "seed", "steps", "distance", "modes", "KL"]]
    for run in runs:
        scores = [f"{value:.4g}" for value in list(run["scores"][-1].values())[1:]] if run["scores"] else ["-"] * 3
        table.append([*(str(run[key]) for key in ("discriminators", "variant", "seed", "steps")), *scores])
    print(aligned(table))
    real = counter.score_images(images[-args.samples :])
    write_results(args.results, seconds=seconds, step_seconds=times, real_images=real, runs=runs)


if __name__ == "__main__":
    main()
