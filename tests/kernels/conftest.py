from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch

from tests.support.addresses import checking_addresses

collect_ignore_glob = [] if find_spec("triton") else ["*.py"]


@pytest.fixture(autouse=True)
def _addresses_are_checked():
    with nullcontext() if torch.cuda.is_available() else checking_addresses():
        yield
