import csv
import json
import math

import numpy as np
import pytest
import torch
from torch import nn

import fastgman
from fastgman import Config, DataError, RunError, SettingError, Trainer, compare, gmam
from fastgman.cli import main
from fastgman.method.aggregates import AGGREGATES
from tests.support.common import noise_images, small_trainer

DATA = noise_images()


@pytest.fixture
def registered():
    fastgman.register_aggregate("weakest", lambda losses, lam: losses.amin())
    fastgman.register_aggregate("squares", lambda losses, lam: losses.square().sum())
    yield
    for name in ("weakest", "squares"):
        AGGREGATES.pop(name, None)


def linear(weight, bias):
    layer = nn.Linear(1, 1)
    layer.weight.data, layer.bias.data = torch.tensor([[weight]]), torch.tensor([bias])
    return layer


def by_hand(fake, *slopes, **settings):
    """A run whose generator always makes `fake`, and whose discriminators give the logit slope·x. The real x is 1."""
    config, critics = (
        Config(latent_dim=1, epsilon=0, penalty=None, **settings),
        [linear(slope, 0.0) for slope in slopes],
    )
    return Trainer(torch.ones(3, 1), config, generator=linear(0.0, fake), discriminators=critics)


@pytest.mark.parametrize(
    ("settings", "aggregate"),
    [
        ({"lam": 0}, lambda v: sum(v) / 2),
        ({"lam": 0, "objective": "nonsaturating", "aggregate": "geometric"}, lambda v: -math.sqrt(v[0] * v[1])),
        ({"lam": 5, "objective": "nonsaturating", "aggregate": "hypervolume"}, lambda v: sum(v) / 2),
        (
            {"lam": "learned"},
            lambda v: sum(x * math.exp(0.126928 * x) for x in v) / sum(math.exp(0.126928 * x) for x in v),
        ),
        ({"aggregate": "max"}, max),
        ({"aggregate": "weakest"}, min),
        ({"aggregate": "squares", "objective": "nonsaturating"}, lambda v: sum(v) / 2),
        ({"schedule": {"lam": [(0, 200), (10, 0)]}, "lam": 0}, max),
    ],
)
def test_a_case_worked_by_hand(settings, aggregate, registered):
    """Slopes of log 3 and log 9 give D(1) = 3/4 and 9/10, D(0) = 1/2, and D(-1) = 1/4 and 1/10."""
    a, b = by_hand(-1.0, math.log(3), math.log(9), **settings), by_hand(0.0, math.log(3))
    first = math.log(aggregate([math.log(3 / 8), math.log(9 / 20)]) / aggregate([math.log(9 / 16), math.log(81 / 100)]))
    second = math.log(math.log(9 / 16) / math.log(3 / 8))
    result = gmam(a, b, torch.ones(3, 1))
    assert (*result, result.score) == pytest.approx((first, second, first - second), rel=1e-5)
    assert result.score > 0  # b's fakes lie nearer the real data
    assert not result.indeterminate


def test_two_sides_that_disagree_are_marked():
    a, b = by_hand(-1.0, 1.0), by_hand(0.0, -1.0)
    assert gmam(a, b, torch.ones(3, 1)).indeterminate
    assert str(compare([a, b], torch.ones(3, 1))).count(" *") == 2 + 1  # and once in the legend


@pytest.mark.parametrize(
    "other",
    [
        {"discriminators": 1},
        {"diverse": True, "width": 32, "latent_dim": 5},
        {"image_size": 32},
        {"image_size": (16, 24)},
        {"aggregate": "f-boost"},
    ],
)
def test_it_is_zero_against_itself_and_antisymmetric_across_shapes(other):
    a, b = small_trainer().fit(5), small_trainer(**other).fit(5)
    assert gmam(a, a, DATA, count=50).score == gmam(b, b, DATA, count=50).score == 0
    assert gmam(a, b, DATA, count=50).score == -gmam(b, a, DATA, count=50).score != 0


def test_a_trained_generator_beats_a_barely_trained_one():
    trainer = Trainer(None, Config(width=32, discriminators=2, batch_size=16), progress=False)
    early, late = trainer.fit(20).snapshot(), trainer.fit(400).snapshot()
    assert gmam(early, late, None).score > 0.5


def test_it_is_refused_where_it_is_undefined():
    with pytest.raises(RunError, match="log-loss, not on 'hinge'"):
        gmam(small_trainer(), small_trainer(objective="hinge"), DATA)
    with pytest.raises(RunError, match="cannot be compared"):
        gmam(small_trainer(), small_trainer(data=noise_images(channels=3)), DATA)
    with pytest.raises(SettingError, match="at least one run"):
        compare([], DATA)


def test_an_aggregate_that_is_not_registered_is_named(tmp_path, registered):
    small_trainer(tmp_path, aggregate="weakest").fit(1)
    del AGGREGATES["weakest"]
    with pytest.raises(SettingError, match=r"register_aggregate\('weakest'"):
        gmam(tmp_path, tmp_path, DATA)


class ByClass(nn.Module):
    """Gives the number of its class, plus `slope` times the input."""

    def __init__(self, numbers, slope):
        super().__init__()
        self.numbers, self.slope = nn.Parameter(torch.tensor(numbers)), slope

    def forward(self, x, labels):
        return self.numbers[labels, None] + self.slope * x


def test_conditional_runs_meet_on_classes_of_the_same_name():
    def run(classes, fakes, logits):
        config = Config(latent_dim=1, conditional=True, epsilon=0, penalty=None)
        networks = {"generator": ByClass(fakes, 0), "discriminators": [ByClass(logits, 1)]}
        return Trainer(torch.ones(len(classes), 1), config, labels=classes, **networks)

    # On the classes b and c they are alike, though they number them differently.
    first, second = run(["b", "c"], [0.1, -0.5], [1.0, 2.0]), run(["a", "b", "c"], [0.9, 0.1, -0.5], [-3.0, 1.0, 2.0])
    other = run(["b", "c"], [0.1, 0.9], [1.0, 2.0])
    data, labels = torch.ones(4, 1), ["c", "b", "c", "b"]
    assert gmam(first, second, data, labels=labels, count=6) == (0, 0)
    assert gmam(first, other, data, labels=labels, count=6).score > 0
    with pytest.raises(DataError, match="has no class 'a'"):
        gmam(first, second, data, labels=["a", "b"] * 2)
    with pytest.raises(DataError, match="bring no labels"):
        gmam(first, second, data)
    with pytest.raises(RunError, match="conditional run with one that is not"):
        gmam(by_hand(0.0, 1.0), first, data, labels=labels)


def test_runs_are_compared_on_their_own_data_by_default(tmp_path):
    for name, images in (("data", DATA), ("other", DATA // 2)):
        np.save(tmp_path / f"{name}.npy", images)
    a, b, c = (tmp_path / name for name in "abc")
    for out, data, size in ((a, "data", 16), (b, "data", 32), (c, "other", 16)):
        small_trainer(out, data=tmp_path / f"{data}.npy", image_size=size).fit(1)
    own = gmam(a, b, count=20)
    assert own == gmam(a, b, DATA, count=20) != gmam(a, b, None, count=20)
    assert main(["compare", str(a), str(b), "--count", "20", "--out", str(tmp_path / "table.json")]) == 0
    assert json.loads((tmp_path / "table.json").read_text())["pairs"][str(a)][str(b)]["mean"] == own.score
    with pytest.raises(DataError, match="different data"):
        compare([a, c])
    with pytest.raises(DataError, match="typo is not a run"):
        fastgman.evaluate(tmp_path / "typo")
    np.save(tmp_path / "data.npy", DATA[1:])
    later = small_trainer(data=tmp_path / "data.npy")
    for runs in ((a, b), (later, a)):
        with pytest.raises(DataError, match="has changed since"):
            gmam(*runs)


def test_labels_given_by_hand_serve_a_runs_own_data_again(tmp_path):
    labels, run = ["a", "b"] * 4, tmp_path / "run"
    np.savez(data := tmp_path / "data.npz", images=DATA[:8], labels=np.full(8, 0.5))  # malformed ones
    Trainer(data, Config(conditional=True, width=16), run, labels=labels, progress=False).save()
    assert gmam(run, run, labels=labels, count=4).score == 0
    np.savez(data, images=DATA[1:9])
    with pytest.raises(DataError, match="has changed since"):
        gmam(run, run, labels=labels, count=4)


class FourAtOnce(nn.Sequential):
    def forward(self, x):
        return super().forward(x.view(4, 1))


def test_own_discriminators_are_shown_the_batches_that_they_were_trained_on():
    def run(kind):
        networks = {"generator": linear(0.5, 0.1), "discriminators": [kind(linear(-2.0, 0.1))]}
        return Trainer(data, Config(latent_dim=1, batch_size=4, penalty=None), **networks, progress=False)

    data, other = torch.linspace(-0.4, 0.6, 7)[:, None], by_hand(0.0, 1.0)
    fixed, plain = run(FourAtOnce), run(nn.Sequential)
    assert gmam(fixed, other, data, count=9) == gmam(plain, other, data, count=9)
    assert fastgman.diagnose(fixed, count=9).real_logits == pytest.approx([-2 * 0.1 + 0.1])


def test_a_score_is_the_sum_of_its_column_whatever_the_numbers_of_seeds():
    runs = {
        name: [small_trainer(seed=10 * count + i).fit(1) for i in range(count)]
        for name, count in zip("abc", (3, 2, 1), strict=True)
    }
    runs["d"] = runs["a"][1:]
    table = compare(runs, DATA, count=20)
    for name, score in table.scores.items():
        assert score.mean == pytest.approx(sum(row[name].mean for row in table.pairs.values()))


def test_the_table_groups_seeds_and_is_written_as_json_and_csv(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runs = {
        f"{name}-{seed}": small_trainer(f"{name}-{seed}", lam=lam, seed=seed).fit(3)
        for name, lam in (("=a", 0), ("b", 9))
        for seed in (0, 1)
    }
    for out in ("table.json", "table.csv"):
        assert main(["compare", *runs, "--data", "demo", "--count", "20", "--out", out]) == 0
    (tmp_path / "mine.csv").write_text("mine")
    again = ["compare", *runs, "--data", "demo", "--count", "2", "--out", "mine.csv"]
    assert (main(again), (tmp_path / "mine.csv").read_text()) == (1, "mine")
    assert [main([*again, "--overwrite"]), main(again)] == [0, 0]
    first, second = (gmam(f"=a-{seed}", f"b-{seed}", None, count=20).score for seed in (0, 1))
    mean, deviation = (first + second) / 2, abs(first - second) / math.sqrt(2)
    assert f"{mean:+.3f} ± {deviation:.3f}" in capsys.readouterr().out
    table = json.loads((tmp_path / "table.json").read_text())
    for cell in (table["scores"]["b-*"], table["pairs"]["=a-*"]["b-*"]):
        assert (cell["mean"], cell["deviation"]) == pytest.approx((mean, deviation))
    with (tmp_path / "table.csv").open() as file:
        rows = {(row["variant"], row["opponent"]): float(row["gmam"]) for row in csv.DictReader(file)}
    assert rows == pytest.approx(
        {("b-*", ""): mean, ("b-*", "'=a-*"): mean, ("'=a-*", ""): -mean, ("'=a-*", "b-*"): -mean}
    )
    assert table["pairs"]["=a-*"]["b-*"]["first"] - table["pairs"]["=a-*"]["b-*"]["second"] == pytest.approx(mean)
    assert len(compare(["b-0", small_trainer(data=DATA // 2, lam=9, seed=1).fit(3)], None, count=20).scores) == 2
    assert len(compare(["b-0", fastgman.load("b-0")], None, count=20).scores) == 2
    printed = str(compare({"one": "b-0", "another": runs["b-1"]}, None, count=20))
    assert printed.splitlines()[0].split() == ["variant", "score", "1", "2"]
