"""Training on a set that stays on the host."""

from contextlib import nullcontext

import pytest

from fastgman.data import feeds
from tests.support.common import (
    DEVICE,
    assert_equal_states,
    small_trainer,
    state_of,
)
from tests.support.replay import recorded_graphs


@pytest.mark.parametrize("critic_steps", [1, 2])
def test_a_streamed_set_trains_exactly_as_a_resident_one(tmp_path, monkeypatch, critic_steps):
    resident = small_trainer(critic_steps=critic_steps).fit(11)
    monkeypatch.setattr(feeds, "_LONGEST_WINDOW", 3)
    monkeypatch.setattr(
        "fastgman.training.trainer.feed_for", lambda data, config, *rest: feeds.Streamed(data.host, config, *rest)
    )
    with nullcontext() if DEVICE.type == "cuda" else recorded_graphs():
        small_trainer(tmp_path, critic_steps=critic_steps).fit(5)
        streamed = small_trainer(tmp_path, critic_steps=critic_steps).fit(11)
    assert_equal_states(state_of(streamed), state_of(resident))
