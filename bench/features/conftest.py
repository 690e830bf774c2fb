from functools import cache
from statistics import median

import pytest

from bench.features.containers import CONTAINERS, npz
from bench.features.sizes import COUNTS, SPECS, labels_for
from bench.timing import seconds_of
from bench.workloads import TINY, images_for


@pytest.fixture
def time(measurements, size):
    """Times a call, in turn with the one that it stands beside. Unless `cold`, each is first called untimed."""

    def measure(feature, call, beside=None, other=None, least=0.1, turns=3, cold=False):
        calls = [call, other] if other else [call]
        least, turns = (0, 1) if TINY else (least, turns)
        for each in [] if cold else calls:
            each()
        pairs = [[seconds_of(each, least, warm=True) for each in calls] for _ in range(turns)]
        ratio = round(median(ours / theirs for ours, theirs in pairs), 3) if other else None
        ms = round(1e3 * median(pair[0] for pair in pairs), 3)
        measurements.add_feature({"feature": feature, "size": size, "ms": ms, "beside": beside, "ratio": ratio})

    return measure


@pytest.fixture(scope="session")
def saved_images(tmp_path_factory):
    """The path of a size's labelled images, in a container that is written once."""

    @cache
    def path_of(size, container=None):
        images = images_for(SPECS[size], COUNTS[size]).permute(0, 2, 3, 1).numpy()
        write = CONTAINERS[container] if container else npz
        return write(tmp_path_factory.mktemp(size) / "images", images, labels_for(len(images)).numpy())

    return path_of
