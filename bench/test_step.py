"""One training step: fastgman beside stock PyTorch. Run with `python -m pytest bench`."""

import torch

from bench.contenders import contender_for
from fastgman.devices import choose_device

DEVICE = choose_device(None)
STEPS_IN_A_ROUND = 50 if DEVICE.type == "cuda" else 1  # enough that waiting for the GPU does not show
ROUNDS = 7


def test_step(benchmark, record, workload, turn, contender):
    runner = contender_for(workload, contender, DEVICE)

    def one_round():
        for _ in range(STEPS_IN_A_ROUND):
            runner.step()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    benchmark.group = workload
    benchmark.pedantic(one_round, rounds=ROUNDS, warmup_rounds=1 if turn else 2)
    record([seconds * 1e3 / STEPS_IN_A_ROUND for seconds in benchmark.stats["data"]])
