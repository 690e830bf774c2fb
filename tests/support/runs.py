"""Looking into a run's folder, and acting in the middle of a fit."""

import json


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def after_step(trainer, number, action):
    step = trainer._backend.step

    def hooked(*inputs):
        step(*inputs)
        if trainer.steps + 1 == number:
            action()

    trainer._backend.step = hooked
