"""What `fit` with a folder costs at 5,000 steps a second: pytest bench/test_fit_overhead.py -s

A stub stands for the GPU. It takes launches into a queue, works each off in 200 µs, and adds up the time for which
the queue was empty. Everything else is real: the loop, the stats of five discriminators, and saves of the default
networks. A save comes every SAVE_SECONDS, far more often than the default minute, so that a short run holds several.
"""

from time import perf_counter, sleep

import pytest
import torch

import fastgman
from fastgman.training import recorder

STEP_SECONDS, SECONDS, SAVE_SECONDS = 200e-6, 31, 10
TARGET = 0.03


class StubBackend:
    def __init__(self, trainer, queued_steps):
        self._row, self._state = trainer._backend.stats().cpu(), trainer._backend.state()
        self._rows = (self._row + 1e-3 * torch.rand(1000, len(self._row))).unbind()
        self._queue_seconds, self._steps = queued_steps * STEP_SECONDS, trainer.steps
        self.done_at = self.started = None
        self.idle = self.longest_idle = 0.0

    def step(self, given=None):
        now = perf_counter()
        self.started = self.started or now
        gap = max(now - (self.done_at or now), 0)
        self.idle, self.longest_idle = self.idle + gap, max(self.longest_idle, gap)
        self.done_at, self._steps = max(now, self.done_at or now) + STEP_SECONDS, self._steps + 1
        if (excess := self.done_at - now - self._queue_seconds) > 0:
            sleep(excess)  # A launch into a full queue blocks, and lets go of the GIL.

    def stats(self):
        return self._rows[self._steps % len(self._rows)].clone()

    def state(self, prefixes=("",), wait=True):
        if wait:
            self.end_of_queue().synchronize()
        return {name: tensor.clone() for name, tensor in self._state.items()} | {"step": torch.tensor(self._steps)}

    def end_of_queue(self, device=None):
        return StubEvent(self.done_at)


class StubEvent:
    def __init__(self, time):
        self._time = time

    def synchronize(self):
        sleep(max(self._time - perf_counter(), 0))


@pytest.mark.filterwarnings("ignore:the generator has collapsed")
@pytest.mark.parametrize("queued_steps", [500, 25])
def test_fit_with_a_folder_keeps_the_device_busy(queued_steps, tmp_path, monkeypatch):
    """CUDA does not say how many launches it queues, so a short queue is measured too."""
    trainer = fastgman.Trainer(None, None, tmp_path, device="cpu").fit(1)
    trainer._backend = trainer._recorder._backend = stub = StubBackend(trainer, queued_steps)
    monkeypatch.setattr(recorder, "end_of_queue", stub.end_of_queue)
    steps = round(SECONDS / STEP_SECONDS)
    trainer.fit(1 + steps, save_seconds=SAVE_SECONDS)
    last_save, overhead = perf_counter() - stub.done_at, stub.idle / SECONDS
    print(
        f"\nqueue of {queued_steps} steps: {overhead:.2%} over a bare step, with {SECONDS // SAVE_SECONDS} saves; "
        f"the longest wait {1e3 * stub.longest_idle:.0f} ms; the last save {last_save:.2f} s after the last step"
    )
    with (tmp_path / "metrics.jsonl").open() as lines:
        assert sum(1 for _ in lines) == fastgman.load(tmp_path, device="cpu").steps == 1 + steps
    assert overhead < TARGET
