"""One training step: fastgman beside stock PyTorch. Run with `python -m pytest bench`."""

from time import perf_counter

from bench.contenders import contender_for
from bench.energy import joules_of
from bench.timing import wait
from bench.workloads import EVERY_WORKLOAD
from fastgman.utils.devices import choose_device

DEVICE = choose_device(None)
STEPS_IN_A_ROUND = 50 if DEVICE.type == "cuda" else 1  # enough that waiting for the GPU does not show
SECONDS_IN_A_TURN, LEAST_ROUNDS, MOST_ROUNDS = 1.5, 2, 10


def test_step(benchmark, measurements, workload, turn, contender):
    runner = contender_for(workload, contender, DEVICE)

    def one_round():
        for _ in range(STEPS_IN_A_ROUND):
            runner.step()
        wait()

    for _ in range(1 if turn else 2):  # the very first may compile or capture
        started = perf_counter()
        one_round()
    rounds = min(max(round(SECONDS_IN_A_TURN / (perf_counter() - started)), LEAST_ROUNDS), MOST_ROUNDS)
    benchmark.group = workload
    benchmark.pedantic(one_round, rounds=rounds)
    measurements.add_step(workload, contender, [1e3 * each / STEPS_IN_A_ROUND for each in benchmark.stats["data"]])
    if turn == 0:
        joules, config = joules_of(runner.step, DEVICE), EVERY_WORKLOAD[workload].config
        per_1000 = joules and round(1000 * joules / (config.critic_steps * config.images_per_step), 4)
        measurements.add_step(workload, contender, joules_per_1000_images=per_1000)
