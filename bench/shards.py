"""A pytest plugin that deals the tests out to several processes, where pytest-xdist may be missing."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", metavar="I/N", help="run every N-th test, starting with the I-th")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, count = map(int, config.getoption("shard").split("/"))
    items[:] = items[first::count]
