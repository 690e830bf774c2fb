"""The curves in a run's folder."""

import subprocess
import sys

import matplotlib as mpl
import numpy as np
from PIL import Image

from fastgman.runs import charts, curves
from fastgman.runs.curves import Curves
from tests.support.common import ROOT, small_trainer
from tests.support.runs import metrics


def test_a_long_runs_points_are_means_over_equal_spans_and_a_field_may_start_late():
    lines = Curves()
    for steps in np.split(np.arange(1, 4801), [1, 7, 1600, 4500]):
        late = {"accuracy": np.stack([steps, -steps], 1)} if steps[0] > 1600 else {}
        lines.add({"step": steps, "aggregate": steps**2, "lam": 0 * steps} | late)
    aggregate, accuracy = lines.panels()
    spans = np.arange(1, 4801).reshape(-1, 16)
    assert np.array_equal(aggregate.lines[""][:2], [spans.mean(1), (spans**2).mean(1)])
    assert np.array_equal(accuracy.lines["1"][:2], [spans.mean(1)[100:], -spans.mean(1)[100:]])


def test_the_picture_has_the_stats_from_before_a_restart_and_the_scores(tmp_path, monkeypatch):
    class Scorer:
        def identity(self, run):
            return "mine"

        def score(self, run):
            return {"distance": 1 / run.steps, "recall": 0.5}

    drawn = []
    small_trainer(tmp_path).fit(2, evaluate_every=2, evaluator=Scorer())
    monkeypatch.setattr(curves, "draw", lambda panels, **how: drawn.extend(panels) or charts.draw(panels, **how))
    small_trainer(tmp_path).fit(4, evaluate_every=2, evaluator=Scorer())
    lines = {panel.title: panel.lines for panel in drawn}
    assert np.allclose(lines["mean logit of fakes"]["2"].y, [row["fake_logits"][2] for row in metrics(tmp_path)])
    assert np.array_equal(lines["distance (lower is better)"][""][:2], [[2, 4], [0.5, 0.25]])
    assert {"accuracy", "penalty", "signal (0 when saturated)", "scores (higher is better)"} <= lines.keys()
    assert Image.open(tmp_path / "curves.png").width > 1000


def test_the_writers_process_needs_no_torch():
    program = "import sys; sys.modules['torch'] = None; import fastgman.runs.metrics"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_no_text_is_taken_for_tex_even_if_the_users_plots_use_it():
    panels = curves.score_panels([{"step": 1, r"$\\λ$": 2.0}], r"$\\λ$")
    with mpl.rc_context({"text.usetex": True}):
        picture = charts.draw(panels)
        assert mpl.rcParams["text.usetex"]
    assert picture == charts.draw(panels)
