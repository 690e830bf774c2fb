"""Fits the tile rule's cost model to timings, and scores the rule's choices against the best that were timed.

    python -m bench.fit_tiles TIMINGS.json            # needs no GPU
    python -m bench.fit_tiles TIMINGS.json --record   # first times the tiles on this GPU, and writes the file

The file maps each call, such as "conv G5 side16 B100 C1 K32", to rows such as {"tile": [128, 32, 16, 4, 3], "us": 8.9}.
A transpose's row has "shares" if its tile holds all phases, and a weight gradient's has "programs". A row with no tile
counts only towards the best time.
"""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fastgman.data.feeds import Resident
from fastgman.engine.dispatch.availability import kernel_module, load_kernel
from fastgman.engine.dispatch.plan import OPS
from fastgman.engine.dispatch.trials import Trial
from fastgman.engine.step import Engine
from fastgman.kernels.tile_rule import H100, NANOSECONDS, Gpu, Work, gpu_of, ranked_tiles, work_of
from fastgman.kernels.tiles import Product, Tile
from fastgman.models.spec import RunSpec
from fastgman.models.state import initial_state
from fastgman.ops import Ops
from fastgman.utils.tables import aligned

from .workloads import WORKLOADS, images_for

FITTED = {name: WORKLOADS[name] for name in ("mnist", "default", "cifar", "large")}
FITTED |= {f"{name}-rgba": replace(FITTED[name], shape=(4, *FITTED[name].shape[1:])) for name in ("cifar", "large")}


class Call(NamedTuple):
    """One product with its timings, in microseconds."""

    product: Product
    times: dict[Tile, float]
    best: float


class Score(NamedTuple):
    """How a rule did on some calls."""

    excess: float  # its total time over the best total, less 1
    untimed: int  # choices that have no timing, each of which is charged its call's worst


def calls_of_a_step(spec: RunSpec, device: str = "meta") -> dict[str, tuple[str, tuple[Any, ...]]]:
    """The op and arguments of each call that takes a tile. Of calls with one name, the first stands for all."""
    calls: dict[str, tuple[str, tuple[Any, ...]]] = {}

    def note(name: str, *args: Any) -> None:
        product = kernel_module(name).product_of(*args)
        shape = product.shape
        sizes = f"G{product.groups} side{shape.height} B{shape.batch} C{shape.hi_channels} K{shape.lo_channels}"
        calls.setdefault(f"{name} {sizes}", (name, args))

    ops = Ops(**{name: partial(note, name) for name in OPS if hasattr(kernel_module(name), "product_of")})
    feed = Resident(images_for(spec, 1).to(device), spec.config, ops)
    Engine(spec, feed, initial_state(spec), torch.bfloat16, ops).step()
    return calls


def record(path: Path) -> None:
    """Time every tile that tuning would try, and all that the rule considers."""
    timings: dict[str, list[dict[str, Any]]] = {}
    for spec in FITTED.values():
        for key, (name, args) in calls_of_a_step(spec, "cuda").items():
            if key in timings:
                continue
            module, trial = kernel_module(name), Trial(getattr(Ops(), name), args)
            tiles = dict.fromkeys(ranked_tiles(module.product_of(*args), gpu_of(args[0])) + module.candidates(*args))
            times = {tile: trial.microseconds_of(partial(load_kernel(name), tile=tile)) for tile in tiles}
            timings[key] = [row_of(tile, us) for tile, us in times.items()]
            path.write_text(json.dumps(timings))


def row_of(tile: Tile, microseconds: float) -> dict[str, Any]:
    """A row of the timings file."""
    return {"tile": tile[:5], "shares": tile.all_phases, "programs": tile.programs, "us": microseconds}


def read_calls(spec: RunSpec, timings: dict[str, list[dict[str, Any]]]) -> dict[str, Call]:
    """A workload's calls, with their timings."""
    calls = {}
    for key, (name, args) in calls_of_a_step(spec).items():
        if key not in timings:
            raise SystemExit(f"the file has no timings of the call {key!r}")
        times = {
            Tile(*row["tile"], all_phases=row.get("shares", False), programs=row.get("programs", 0)): row["us"]
            for row in timings[key]
            if "tile" in row
        }
        calls[key] = Call(kernel_module(name).product_of(*args), times, min(row["us"] for row in timings[key]))
    return calls


def fit(calls: list[Call], gpu: Gpu) -> Work:
    """Least squares on the differences between a call's tiles, relative to its best time. Fast tiles count most."""
    terms, targets = [], []
    for call in calls:
        tiles = [tile for tile in ranked_tiles(call.product, gpu) if tile in call.times]
        work = np.array([work_of(call.product, tile, gpu) for tile in tiles], dtype=float)
        times = np.array([call.times[tile] for tile in tiles])
        weights = times**-2 / np.sum(times**-2)
        factors = np.sqrt(weights) / times.min()
        terms.append((work - weights @ work) * factors[:, None])
        targets.append((times - weights @ times) * factors)
    microseconds, *_ = np.linalg.lstsq(np.concatenate(terms), np.concatenate(targets), rcond=None)
    return Work._make(float(f"{1000 * each:.3g}") for each in microseconds)


def score(calls: list[Call], gpu: Gpu, nanoseconds: Work) -> Score:
    """How the rule does with these weights."""
    total, untimed = 0.0, 0
    for call in calls:
        choice = ranked_tiles(call.product, gpu, nanoseconds)[0]
        total += call.times.get(choice, max(call.times.values()))
        untimed += choice not in call.times
    return Score(total / sum(call.best for call in calls) - 1, untimed)


def report(timings: dict[str, list[dict[str, Any]]], gpu: Gpu) -> str:
    """The fitted weights, and each workload's scores."""
    by_workload = {name: read_calls(spec, timings) for name, spec in FITTED.items()}
    every_call = {key: call for calls in by_workload.values() for key, call in calls.items()}
    fitted = fit(list(every_call.values()), gpu)
    rows = [["Workload", "Best, µs", "As shipped", "Fitted to all", "Fitted without it"]]
    for name, calls in by_workload.items():
        # A workload's RGBA form is nearly the same, so it is left out too.
        left_out = {
            key for other, spec in FITTED.items() if spec.config == FITTED[name].config for key in by_workload[other]
        }
        without = fit([call for key, call in every_call.items() if key not in left_out], gpu)
        scores = [score(list(calls.values()), gpu, weights) for weights in (NANOSECONDS, fitted, without)]
        cells = [f"{excess:+.1%} ({untimed} untimed)" for excess, untimed in scores]
        rows.append([name, f"{sum(call.best for call in calls.values()):.0f}", *cells])
    return f"NANOSECONDS = {fitted}\n\n{aligned(rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("timings", type=Path)
    parser.add_argument("--record", action="store_true", help="time the tiles on this GPU into a new file")
    parser.add_argument("--gpu", type=int, nargs=3, default=H100, metavar=Gpu._fields, help="if not an H100's")
    args = parser.parse_args()
    gpu = Gpu(*args.gpu)
    if args.record:
        if args.timings.exists() or not torch.cuda.is_available():
            parser.error("--record needs a GPU, and the name of a file that does not exist yet")
        record(args.timings)
        gpu = gpu_of(torch.empty(0, device="cuda"))
    print(f"{gpu}\n{report(json.loads(args.timings.read_bytes()), gpu)}")


if __name__ == "__main__":
    main()
