import re
import signal
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

import fastgman
from fastgman import Config, RunError, SettingError, sweep
from fastgman.cli import main
from fastgman.data.images import Reading
from fastgman.evaluation import classifier
from fastgman.evaluation.curves import steadiness
from fastgman.training import sweeps
from fastgman.utils.digests import digest_of
from tests.support.common import ROOT, SMALL, assert_equal_states, noise_images, small_trainer, state_of

BASE = Config(**SMALL)
VARIANTS = {"star": BASE, "max": replace(BASE, aggregate="max")}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def small_sweep(out, variants=VARIANTS, **options):
    return sweep(noise_images(), variants, out, **({"steps": 6, "seeds": 2, "progress": False} | options))


def test_runs_side_by_side_equal_runs_alone_and_the_data_load_once(tmp_path, monkeypatch):
    loads, read = [], Reading._read
    monkeypatch.setattr(Reading, "_read", lambda *args: loads.append(args) or read(*args))
    result = small_sweep(tmp_path, side_by_side=3)
    assert len(loads) == 1
    alone = small_trainer(aggregate="max", seed=1).fit(6)
    assert_equal_states(load_file(result.runs["max"][1] / "checkpoint.safetensors"), state_of(alone))
    with pytest.raises(RunError, match="already at step 6"):
        small_sweep(tmp_path, steps=5)


@pytest.mark.parametrize("stop", ["SIGKILL", "SIGTERM"])
def test_a_sweep_killed_half_way_finishes_with_the_same_table(tmp_path, stop):
    program = f"""
import signal
from fastgman import Trainer
from tests.training.test_sweeps import small_sweep
advance = Trainer._advance
def dying(trainer):
    if trainer.config.aggregate == "max" and trainer.steps == 3:
        signal.raise_signal(signal.{stop})
    return advance(trainer)
Trainer._advance = dying
small_sweep({str(tmp_path / "killed")!r}, side_by_side=2)
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == -getattr(signal, stop)
    assert fastgman.load(tmp_path / "killed" / "max" / "seed-0").steps == (4 if stop == "SIGTERM" else 0)
    assert small_sweep(tmp_path / "killed").table == small_sweep(tmp_path / "unbroken").table


def test_a_diverged_run_is_reported_and_names_stay_text(tmp_path):
    odd = "_<script>alert(1)</script> $\\x$"
    variants = {odd: BASE, "wild": replace(BASE, objective="kl", lr=1e6), "hinge": replace(BASE, objective="hinge")}
    result = small_sweep(tmp_path, variants, seeds=[4], side_by_side=2)
    assert list(result.diverged) == [tmp_path / "wild" / "seed-4"]
    assert [len(paths) for paths in result.runs.values()] == [1, 0, 1]
    assert list(result.table.scores) == [odd]
    page = Page(result.report)
    assert "script" not in page.tags
    assert odd in page.texts
    for wanted in ("training diverged at step", "undefined for critics .*: hinge", "no quality scores"):
        assert re.search(wanted, " ".join(page.texts))


def test_a_run_that_fails_only_when_it_is_judged_is_reported_as_diverged(tmp_path):
    result = small_sweep(tmp_path, {"calm": BASE, "wild": replace(BASE, lr=1e12)}, steps=1)
    assert (len(result.diverged), list(result.table.scores)) == (2, ["calm"])


def test_options_for_the_data_apply_at_each_variants_own_size_and_to_the_labels(tmp_path):
    for index, image in enumerate(noise_images(6, 3, 128).permute(0, 2, 3, 1).numpy()):
        (tmp_path / "set" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "set" / "ab"[index % 2] / f"{index}.png")
    (tmp_path / "set" / "a" / "bad.png").write_text("junk")
    data, run = str(tmp_path / "set"), tmp_path / "out" / "gan,image_size=128" / "seed-0"
    flags = "--variants gan,image_size=128 --seeds 1 --steps 1 --width 16 --batch-size 1 --channels 1 --skip-bad"
    with pytest.warns(UserWarning, match="skipped"):
        wanted = fastgman.load_images(data, 128, 1, skip_bad=True)
    with mock.patch.object(sweeps, "TRAINING_COUNT", 4), mock.patch.object(classifier, "_STEPS", 1):
        assert main(["sweep", data, *flags.split(), "--out", str(tmp_path / "out")]) == 0
        assert main(["evaluate", str(run), "--data", data, "--skip-bad", "--count", "4"]) == 0
    assert fastgman.load(run).data_digest == digest_of(wanted)
    assert (run / "best.safetensors").exists()


def test_the_command_ends_with_a_self_contained_report(tmp_path, capsys):
    flags = "--variants gman-0 gman-1,discriminators=2,dropout=0.1:0.2 --seeds 1 --steps 500 --evaluate-every 250"
    assert (
        main(
            [
                "sweep",
                *flags.split(),
                "--width",
                "16",
                "--batch-size",
                "1",
                "--discriminators",
                "1",
                "--out",
                str(tmp_path),
            ]
        )
        == 0
    )
    assert "report.html" in capsys.readouterr().out
    config = fastgman.load(tmp_path / "gman-1,discriminators=2,dropout=0.1_0.2" / "seed-0").config
    assert config == Config(width=16, batch_size=1, discriminators=2, lam=1, dropout=(0.1, 0.2), penalty="r1")
    page = Page(tmp_path / "report.html")
    assert [source[:22] for source in page.sources] == ["data:image/png;base64,"] * (5 + 2)
    for caption in ("loss F", "Steady state", "λ over time", "Quality against step", "Quality against seconds"):
        assert caption in " ".join(page.texts)


def test_steadiness_is_the_papers_measure():
    swings = np.repeat(np.resize([1.0, -1.0], 11), 50)  # means over 50 steps of ±1, whose deviation is 1
    line = steadiness(np.stack([swings, 4 * swings + 7]))
    assert (line.x.tolist(), line.y.tolist()) == ([500, 550], pytest.approx([2, 2]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variants": ["gman-9"]}, "unknown preset"),
        ({"variants": {"a b": BASE, "A/b": BASE}}, "would share the folder"),
        ({"variants": {}}, "not empty"),
        ({"seeds": 0}, "seeds must be"),
        ({"steps": 0}, "steps must be"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(SettingError, match=message):
        small_sweep(tmp_path, **options)
    assert not list(tmp_path.iterdir())
