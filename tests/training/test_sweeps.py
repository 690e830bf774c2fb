import json
import re
import signal
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from unittest import mock

import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import fastgman
from fastgman import Config, DataError, RunError, SettingError, compare, grid, sweep
from fastgman.cli import main
from fastgman.data.images import Reading
from fastgman.evaluation import classifier, curves, report
from fastgman.evaluation.curves import steadiness
from fastgman.method.aggregates import AGGREGATES
from fastgman.method.objectives import OBJECTIVES
from fastgman.training import sweeps
from fastgman.utils.digests import digest_of
from tests.support.common import ROOT, SMALL, assert_equal_states, noise_images, small_trainer, state_of

BASE = Config(**SMALL)
VARIANTS = {"star": BASE, "max": replace(BASE, aggregate="max")}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(path.read_text("utf-8").replace("<wbr>", ""))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


class Scripted:
    """A scorer whose numbers follow from the run's settings."""

    def score(self, run):
        distance = 10 * run.config.discriminators + 2 * run.config.seed + abs(run.steps - 2)
        return {"distance": distance, "precision": 0.5}

    def identity(self, run):
        return "scripted"


@pytest.fixture
def undrawn(monkeypatch):
    """Charts cost far more than these runs' steps."""
    monkeypatch.setattr(report, "chart", lambda *_, **__: b"")


def small_sweep(out, variants=VARIANTS, **options):
    return sweep(noise_images(), variants, out, **({"steps": 6, "seeds": 2, "progress": False} | options))


def test_runs_side_by_side_equal_runs_alone_and_the_data_load_once(tmp_path, monkeypatch, undrawn):
    loads, read = [], Reading._read
    monkeypatch.setattr(Reading, "_read", lambda *args: loads.append(args) or read(*args))
    result = small_sweep(tmp_path, side_by_side=3)
    assert len(loads) == 1
    alone = small_trainer(aggregate="max", seed=1).fit(6)
    assert_equal_states(load_file(result.runs["max"][1] / "checkpoint.safetensors"), state_of(alone))
    with pytest.raises(RunError, match="already at step 6"):
        small_sweep(tmp_path, steps=5)


@pytest.mark.parametrize("stop", ["SIGKILL", "SIGTERM"])
def test_a_sweep_killed_half_way_finishes_with_the_same_table(tmp_path, stop, undrawn):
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
    assert [(row["failed"], row["gmam"]) for row in result.rows] == [(False, 0), (True, None), (False, None)]
    with pytest.warns(UserWarning, match="left out") as said:
        assert len(compare(tmp_path, noise_images(), count=4).scores) == 1
    assert len(said) == 2
    for wanted in ("training diverged at step", "undefined for the variants .*: hinge", "no quality scores"):
        assert re.search(wanted, " ".join(page.texts))


def test_a_run_that_fails_only_when_it_is_judged_is_reported_as_diverged(tmp_path, undrawn):
    wild = replace(BASE, lr=1e12)
    variants = {"calm": BASE, "wild": wild, "hinge": replace(wild, objective="hinge")}
    result = small_sweep(tmp_path, variants, steps=1, seeds=1)
    assert (len(result.diverged), list(result.table.scores)) == (2, ["calm"])
    with pytest.warns(UserWarning, match="is left out") as said:
        assert list(compare(tmp_path, noise_images(), count=4).scores) == ["calm"]
    assert "diverged" in str(said[-1].message)


def test_charts_keep_objectives_apart_and_give_a_number_for_a_name_that_they_cannot_show(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(report, "chart", lambda lines, *_, **__: drawn.append(list(lines)) or b"")
    plain = replace(BASE, lam=0)
    variants = {"λ=0,lr=1": plain, "猫": plain, "long" * 20: replace(plain, objective="hinge")}
    result = small_sweep(tmp_path, variants, steps=1, seeds=1)
    assert drawn == [["1. λ=0, lr=1", "variant 2"], ["variant 3"]]
    texts = Page(result.report).texts
    assert texts[texts.index("猫") - 1] == "2."


def test_a_scorers_odd_names_and_nan_keep_their_places(tmp_path, undrawn):
    class Odd(Scripted):
        def score(self, run):
            return {"distance": np.nan if run.steps == 1 else 5, "gmam": 7, "lr": 8}

    (row,) = small_sweep(tmp_path, {"a": BASE}, steps=2, seeds=1, evaluator=Odd()).rows
    wanted = {"best_step": 2, "score_gmam": 7, "gmam": 0, "score_lr": 8, "lr": BASE.lr}
    assert {name: row[name] for name in wanted} == wanted


def test_options_for_the_data_apply_at_each_variants_own_size_and_to_the_labels(tmp_path, undrawn):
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


def test_the_command_ends_with_a_self_contained_report(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(curves, "SPAN", 2)  # The steady-state curve then needs 20 steps, not 500.
    flags = "--variants gman-0 gman-1,discriminators=2 --grid dropout=0.1:0.2 --seeds 1 --steps 20"
    flags += " --evaluate-every 20 --width 16 --batch-size 1 --discriminators 1"
    assert main(["sweep", *flags.split(), "--out", str(tmp_path)]) == 0
    assert "report.html" in capsys.readouterr().out
    config = fastgman.load(tmp_path / "gman-1,discriminators=2,dropout=0.1_0.2" / "seed-0").config
    assert config == Config(width=16, batch_size=1, discriminators=2, lam=1, dropout=(0.1, 0.2), penalty="r1")
    page = Page(tmp_path / "report.html")
    assert [source[:22] for source in page.sources] == ["data:image/png;base64,"] * (5 + 2)
    for caption in ("loss F", "Steady state", "λ over time", "Quality against step", "Quality against seconds"):
        assert caption in " ".join(page.texts)


def test_a_grid_names_each_combination():
    variants = grid(BASE, discriminators=np.array([1, 5]), dropout=[None, (0.1, 0.2)])
    assert list(variants) == [f"discriminators={n},dropout={d}" for n in (1, 5) for d in ("None", "0.1:0.2")]
    assert variants["discriminators=5,dropout=0.1:0.2"] == replace(BASE, discriminators=5, dropout=(0.1, 0.2))
    for settings, message in [
        ({}, "at least one setting"),
        ({"lam": "learned"}, "list of distinct values"),
        ({"lam": [1, 1]}, "list of distinct values"),
        ({"seed": [0, 1]}, "cannot vary the seed"),
        ({"lamm": [0]}, "did you mean 'lam'"),
        ({"width": [16, 17]}, "variant width=17: width must be"),
    ]:
        with pytest.raises(SettingError, match=message):
            grid(BASE, **settings)


@pytest.mark.parametrize("flags", ["", "--grid lam", "--grid lam=0 lam=1", "--grid lam=0,width=16"])
def test_the_command_refuses_a_bad_grid(flags, capsys):
    assert main(["sweep", *flags.split()]) != 0
    assert "--grid" in capsys.readouterr().err


def test_each_run_gets_a_row_and_each_variant_a_mean_and_a_deviation(tmp_path, undrawn):
    variants = {"=three": BASE, **grid(BASE, discriminators=[1])}
    result = small_sweep(tmp_path, variants, steps=4, evaluator=Scripted(), evaluate_every=2, keep_every=3)
    table = pandas.read_csv(tmp_path / "scores.csv")
    assert table.variant.tolist() == ["'=three"] * 2 + ["discriminators=1"] * 2
    pandas.testing.assert_frame_equal(
        table.drop(columns=["variant", "folder"]).dropna(axis=1),
        pandas.DataFrame(result.rows).drop(columns=["variant", "folder"]).dropna(axis=1),
    )
    wanted = {"seed": 1, "steps": 4, "images_per_step": 12, "distance": 34, "best_distance": 32, "best_step": 2}
    wanted |= {"precision": 0.5, "config_precision": "auto", "discriminators": 3, "betas": "[0.0, 0.9]"}
    assert {name: result.rows[1][name] for name in wanted} == wanted
    assert result.rows[1]["seconds"] > 0
    one, three = (result.runs[name][1] for name in ("discriminators=1", "=three"))
    assert result.rows[1]["gmam"] == pytest.approx(fastgman.gmam(one, three, noise_images()).score)
    assert fastgman.load(one / "checkpoints" / "step-0000003.safetensors").steps == 3
    texts = Page(result.report).texts
    assert texts.index("13.0 ± 1.4") < texts.index("33.0 ± 1.4")

    (tmp_path / "notes.txt").write_text("mine")
    for runs in (tmp_path, sorted(tmp_path.glob("[!.]*")), {name: str(tmp_path / name) for name in variants}):
        assert compare(runs, noise_images()) == result.table


def test_own_networks_differ_by_seed_and_by_variant_and_resume(tmp_path, undrawn):
    def generator(config):
        return nn.Linear(config.latent_dim, 2)

    def discriminators(config):
        return (nn.Linear(2, 1) for _ in range(config.discriminators))

    points, fixed = torch.linspace(-1, 1, 40).view(20, 2), generator(BASE)
    variants = grid(replace(BASE, dropout=None, penalty=None, lr=1e-9), discriminators=[1, 2])
    own = {"generator": dict(zip(variants, (generator, fixed), strict=True)), "discriminators": discriminators}
    for steps in (1, 2):
        result = sweep(points, variants, tmp_path, steps=steps, seeds=2, labels=[0, 1] * 10, progress=False, **own)
    assert [row["discriminators"] for row in result.rows] == [1, 1, 2, 2]
    assert len(result.table.scores) == 2
    drawn, copied = (
        [fastgman.load(path, generator=fixed).generator(ema=False).weight for path in paths]
        for paths in result.runs.values()
    )
    assert not torch.allclose(*drawn, atol=1e-3)
    assert all(torch.allclose(weight, fixed.weight, atol=1e-6) for weight in copied)


def test_a_sweep_over_conditional_takes_labels_and_ends_in_a_report(tmp_path, monkeypatch, undrawn):
    monkeypatch.setattr(classifier, "_STEPS", 1)
    monkeypatch.setattr(sweeps, "TRAINING_COUNT", 8)
    variants, options = grid(BASE, conditional=[False, True]), {"steps": 1, "seeds": 1}
    with pytest.raises(DataError, match="bring no labels"):
        small_sweep(tmp_path, variants, **options)
    assert not list(tmp_path.iterdir())
    with pytest.warns(UserWarning, match="as often as a guess"):
        result = small_sweep(tmp_path, variants, labels=["a", "b"] * 18 + ["a"], **options)
    assert [row["label_agreement"] is None for row in result.rows] == [True, False]
    assert "left out: GMAM cannot compare a conditional run" in " ".join(Page(result.report).texts)


def test_registered_formulas_are_swept_and_only_the_objective_has_no_gmam(tmp_path, undrawn):
    with mock.patch.dict(AGGREGATES), mock.patch.dict(OBJECTIVES):
        fastgman.register_aggregate("median", lambda losses, lam: losses.median())
        fastgman.register_objective("gap", value=lambda real, fake: (real - fake).mean(-1))
        result = small_sweep(tmp_path, grid(BASE, aggregate=["median"], objective=["minimax", "gap"]), steps=1, seeds=1)
    assert [(row["failed"], row["gmam"]) for row in result.rows] == [(False, 0), (False, None)]


def test_many_variants_get_no_gmam_table_and_only_the_best_are_drawn(tmp_path, monkeypatch, undrawn):
    variants = grid(BASE, discriminators=[3, 1, 2])
    small_sweep(tmp_path, dict(list(variants.items())[:1]), seeds=1, steps=1)
    for module in (sweeps, report):
        monkeypatch.setattr(module, "MOST_VARIANTS", 2)
    result = small_sweep(tmp_path, variants, seeds=1, steps=1, evaluator=Scripted())
    assert (result.table, len(result.rows), (tmp_path / "gmam.json").exists()) == (None, 3, False)
    texts = Page(result.report).texts
    assert "GMAM table is left out" in " ".join(texts)
    assert [text for text in texts if ", seed" in text] == [f"discriminators={n}, seed 0" for n in (1, 2)]


@pytest.mark.parametrize("name", ["report.html", "scores.csv", "gmam.json"])
def test_a_users_file_is_refused_before_training(tmp_path, name, undrawn):
    (tmp_path / name).write_text("mine")
    with pytest.raises(RunError, match="--overwrite"):
        small_sweep(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]
    small_sweep(tmp_path, {"a": BASE}, steps=1, seeds=1, overwrite=True)
    assert (tmp_path / name).read_text() != "mine"


def test_a_sweep_of_release_0_2_goes_on_with_its_own_files_and_scores(tmp_path, undrawn):
    class Older(Scripted):
        def score(self, run):
            return {"distance": 7}

    small_sweep(tmp_path, {"a": BASE}, steps=1, seeds=1, evaluator=Older())
    for name in (".fastgman-outputs", "scores.csv"):
        (tmp_path / name).unlink()
    (tmp_path / "report.html").write_text('<!doctype html><html lang="en">\n<meta charset="utf-8"><h1>Sweep: a</h1>')
    (tmp_path / "gmam.json").write_text(json.dumps({"scores": {}, "pairs": {}}))
    metrics = tmp_path / "a" / "seed-0" / "metrics.jsonl"
    metrics.write_bytes(b'{"step":1,"val\n' + metrics.read_bytes())
    rows = small_sweep(tmp_path, {"a": BASE}, steps=1, evaluator=Scripted()).rows
    assert [(row["distance"], row["precision"]) for row in rows] == [(7, None), (33, 0.5)]


def test_a_sweep_on_the_cpu_leaves_other_accelerators_alone(tmp_path, monkeypatch, undrawn):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert small_sweep(tmp_path, {"a": BASE}, steps=1, seeds=1, device="cpu").report.exists()


def test_steadiness_is_the_papers_measure():
    swings = np.repeat(np.resize([1.0, -1.0], 11), 50)  # means over 50 steps of ±1, whose deviation is 1
    line = steadiness(np.stack([swings, 4 * swings + 7]))
    assert (line.x.tolist(), line.y.tolist()) == ([500, 550], pytest.approx([2, 2]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variants": ["gman-9"]}, "unknown preset"),
        ({"variants": {"a b": BASE, "A/b": BASE}}, "would share the folder"),
        ({"variants": {"scores.csv": BASE}}, "would share the folder"),
        ({"generator": nn.Identity}, "must take the run's config"),
        ({"generator": {"stra": nn.Identity()}}, "unknown variant 'stra'"),
        ({"variants": grid(BASE, discriminators=[1, 2]), "discriminators": [nn.Identity()]}, "one list cannot"),
        ({"variants": {}}, "not empty"),
        ({"variants": BASE}, "mapping of names to configs"),
        ({"variants": [BASE]}, "mapping of names to configs"),
        ({"evaluator": "timm:resnet18"}, "evaluator must be"),
        ({"generator": {"star": nn.Linear(100, 2)}}, "variant star: the generator"),
        ({"seeds": 0}, "seeds must be"),
        ({"steps": 0}, "steps must be"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(SettingError, match=message):
        small_sweep(tmp_path, **options)
    assert not list(tmp_path.iterdir())
