"""The paper's MNIST comparison at full size. The GPU check records how long it takes."""

import pytest

from fastgman import Config, sweep

pytestmark = pytest.mark.gpu


def test_six_variants_with_five_seeds_for_12_000_steps(tmp_path):
    names = ("gan", "mod-gan", "gman-0", "gman-1", "gman-max", "gman-star")
    result = sweep(None, {name: Config.preset(name) for name in names}, tmp_path, steps=12_000, seeds=5, progress=False)
    assert set(result.table.scores) == set(names)
