"""One training step: fastgman beside stock PyTorch. Run with `python -m pytest bench`."""

import torch

from bench.conftest import OURS
from bench.parity import check_ours, check_stock
from bench.stock import Stock, flavours
from bench.workloads import WORKLOADS, images_for
from fastgman import Trainer
from fastgman.devices import choose_device

DEVICE = choose_device(None)
STEPS_IN_A_ROUND = 50 if DEVICE.type == "cuda" else 1  # enough that waiting for the GPU does not show
ROUNDS, WARM_UP_ROUNDS = 20, 3


def test_step(benchmark, record, workload, contender):
    architecture = WORKLOADS[workload]
    if contender == OURS:
        check_ours(architecture, "auto", DEVICE)
        runner = Trainer(images_for(architecture), architecture.config)
    else:
        runner = Stock(architecture, images_for(architecture), flavours(DEVICE)[contender], DEVICE)
        check_stock(runner, architecture)

    def one_round():
        for _ in range(STEPS_IN_A_ROUND):
            runner.step()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    benchmark.group = workload
    benchmark.pedantic(one_round, rounds=ROUNDS, warmup_rounds=WARM_UP_ROUNDS)
    times = {f"{name}_ms": round(benchmark.stats[name] * 1e3 / STEPS_IN_A_ROUND, 4) for name in ("q1", "median", "q3")}
    record({"workload": workload, "contender": contender, **times})
