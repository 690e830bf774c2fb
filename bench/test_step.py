"""One training step: fastgman beside stock PyTorch. Run with `python -m pytest bench`."""

from time import perf_counter

import torch

from bench.contenders import contender_for
from fastgman.devices import choose_device

DEVICE = choose_device(None)
STEPS_IN_A_ROUND = 50 if DEVICE.type == "cuda" else 1  # enough that waiting for the GPU does not show
SECONDS_IN_A_TURN, LEAST_ROUNDS, MOST_ROUNDS = 3, 2, 15


def test_step(benchmark, record, workload, turn, contender):
    runner = contender_for(workload, contender, DEVICE)

    def one_round():
        for _ in range(STEPS_IN_A_ROUND):
            runner.step()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    for _ in range(1 if turn else 2):  # the very first may compile or capture
        started = perf_counter()
        one_round()
    rounds = min(max(round(SECONDS_IN_A_TURN / (perf_counter() - started)), LEAST_ROUNDS), MOST_ROUNDS)
    benchmark.group = workload
    benchmark.pedantic(one_round, rounds=rounds)
    record([seconds * 1e3 / STEPS_IN_A_ROUND for seconds in benchmark.stats["data"]])
