"""One training step: fastgman beside stock PyTorch. Run with `python -m pytest bench`."""

from contextlib import contextmanager

from bench.contenders import OURS, check_parity
from bench.energy import joules_of
from bench.timing import profile_of, rounds_of
from bench.workloads import EVERY_WORKLOAD, TINY
from fastgman.utils.devices import choose_device

DEVICE = choose_device(None)
ON_A_GPU = DEVICE.type == "cuda"
STEPS_IN_A_ROUND = 50 if ON_A_GPU else 1  # enough that waiting for the GPU does not show
TURNS = 3  # Contenders take turns, so that a machine whose speed drifts favours none of them.
SECONDS_IN_A_TURN = 0 if TINY else 0.2 if ON_A_GPU else 0.4


def test_step(workers, measurements, workload):
    running, errors = {worker.name: worker for worker in workers}, []

    @contextmanager
    def dropped_if_it_fails(name):
        try:
            yield
        except Exception as error:
            del running[name]
            error.add_note(f"in the contender {name}")
            errors.append(error)

    for name, worker in list(running.items()):
        with dropped_if_it_fails(name):
            check_parity(worker.settle(), workload, name, DEVICE)

    times = {name: [] for name in running}
    for _ in range(TURNS):
        for name, worker in list(running.items()):
            with dropped_if_it_fails(name):
                times[name] += worker.ask(rounds_of, STEPS_IN_A_ROUND, SECONDS_IN_A_TURN)
    for name in running:
        measurements.add_times(workload, name, times[name])

    config = EVERY_WORKLOAD[workload].config
    if measurements.details and OURS in running:
        joules = running[OURS].ask(joules_of, DEVICE)
        per_1000 = joules and round(1000 * joules / (config.critic_steps * config.images_per_step), 4)
        measurements.add_notes(workload, OURS, joules_per_1000_images=per_1000)
        # This comes last, because launches stay slower once the profiler has run.
        measurements.add("profiles", workload, running[OURS].ask(profile_of, 10 if ON_A_GPU else 1))
    if errors:
        raise ExceptionGroup("some contenders were not timed", errors)
