"""Each command once, from its start to its exit."""

import os
import subprocess
import sys
from functools import partial

import pytest

import fastgman
from bench.features.containers import CONTAINERS
from bench.features.sizes import COUNTS, SPECS, needs_a_gpu, sizes
from bench.provenance import ROOT


@pytest.fixture
def command(time):
    def timed(feature, *arguments, **environment):
        words = [sys.executable, "-m", "fastgman", *map(str, arguments)]
        run = partial(subprocess.run, words, check=True, cwd=ROOT, env=os.environ | environment)
        time(feature, run, least=0, turns=1, cold=True)

    return timed


def one_step(size):
    config = SPECS[size].config
    sized = [
        f"--discriminators={config.discriminators}",
        f"--batch-size={config.batch_size}",
        f"--width={config.width}",
    ]
    return ["--steps=1", *sized]


@sizes()
def test_the_life_of_a_run(command, size, saved_images, tmp_path):
    train, run, side = ["train", saved_images(size), *one_step(size)], tmp_path / "run", SPECS[size].size[0]
    command("`fastgman --help`", "--help")
    command("`fastgman train`, one step", *train, "--out", run)
    options = ["--conditional", "--mirror", "--augment=translation", "--schedule=lr=0:3e-3,100:0"]
    options += ["--image-size", side, side + 8]
    feature = "`fastgman train` with classes, `mirror`, translation, a schedule and a rectangle"
    command(feature, *train, *options, "--out", tmp_path / "classes")
    command("`fastgman train --init-from`", *train, "--init-from", run, "--out", tmp_path / "tuned")
    command("`fastgman resume`, one step", "resume", run, "--steps=2")

    count, array = f"--count={COUNTS[size]}", f"--out={tmp_path / 'samples.npy'}"
    command("`fastgman sample` of n", "sample", run, count, array)
    command("`fastgman sample --label`", "sample", tmp_path / "classes", count, array, "--label=3")
    command("`fastgman sample` to a GIF", "sample", run, "--out", tmp_path / "walks.gif")
    command("`fastgman diagnose` on n", "diagnose", run, count)
    # The classifier is trained once for a set of images, and kept. The time is that of a later call.
    fastgman.evaluate(run, count=2)
    command("`fastgman evaluate` on n", "evaluate", run, count)


@sizes()
@pytest.mark.parametrize("container", list(CONTAINERS)[1:])
def test_training_from(command, size, container, saved_images, tmp_path):
    arguments = "train", saved_images(size, container), *one_step(size), "--out", tmp_path
    command(f"`fastgman train` from {container}", *arguments)


@sizes()
def test_the_doctor(command, size):
    spec = SPECS[size]
    shape = f"--channels={spec.channels}", f"--image-size={spec.size[0]}"
    command("`fastgman doctor`", "doctor", *shape, *one_step(size)[1:])


@needs_a_gpu
@pytest.mark.parametrize("size", ["default"])
def test_the_first_step_with_empty_caches(command, size, tmp_path):
    caches = {"FASTGMAN_CACHE": str(tmp_path / "plans"), "TRITON_CACHE_DIR": str(tmp_path / "kernels")}
    for state in ("empty", "full"):
        arguments = "train", *one_step(size), "--out", tmp_path / state
        command(f"`fastgman train`, one step, with {state} caches", *arguments, **caches)
