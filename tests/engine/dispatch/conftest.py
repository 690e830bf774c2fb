from functools import partial
from types import SimpleNamespace

import pytest

from fastgman.engine import graph
from fastgman.engine.dispatch import availability, plan, trials
from fastgman.engine.dispatch.implementations import TWINS


class Kernels:
    """Stand-ins for the kernels and the clock. Each is its twin unless `replaced`, and the faster unless `slow`.

    `conv` also takes a tile, which is [its microseconds, the error that it adds].
    """

    def __init__(self):
        self.replaced, self.slow, self.trials = {}, set(), 0
        self.variants, self.candidates, self.tiles_run = [], [], []

    def load(self, name):
        return partial(self._run, name)

    def module(self, name):
        if name == "conv":
            return SimpleNamespace(variants=lambda *_: self.variants, candidates=lambda *_: [[1, 0], *self.candidates])

    def time(self, op):
        self.trials += 1
        if getattr(op, "func", None) != self._run:
            return 2.0
        return op.keywords["tile"][0] if op.keywords else 3.0 if op.args[0] in self.slow else 1.0

    def _run(self, name, *args, tile=None):
        result = self.replaced.get(name, TWINS[name])(*args)
        if tile:
            self.tiles_run.append(tile)
            args[2].add_(tile[1])
        return result


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    """Trainers on any device get a plan, with stand-ins for the kernels, and no graph, which would hide their calls."""
    kernels = Kernels()
    monkeypatch.setenv("FASTGMAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(graph, "can_capture", lambda device: False)
    monkeypatch.setattr(availability, "load_kernel", kernels.load)
    monkeypatch.setattr(availability, "kernel_module", kernels.module)
    monkeypatch.setattr(trials.Trial, "microseconds_of", lambda trial, op: kernels.time(op))
    monkeypatch.setattr(
        "fastgman.training.trainer.plan_for",
        lambda backend, device, *_: None if backend == "torch" else plan.Plan(device, backend == "triton"),
    )
    return kernels
