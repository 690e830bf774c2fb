"""Work beside the training thread."""

import os
import signal
import subprocess
import sys

import pytest

from fastgman.utils.background import Background
from tests.support.common import ROOT


def test_a_process_computes_until_it_is_killed_and_is_gone_at_the_end():
    background, workers = Background(), []

    def job():
        workers.append(background.compute(os.getpid))

    for ending in (lambda: os.kill(workers[-1], signal.SIGKILL), background.close):
        background.start()
        background.submit(job)
        background.wait()
        ending()
        background.submit(job)
        background.close()
    assert [worker == os.getpid() for worker in workers] == [False, True] * 2
    for worker in workers[::2]:
        with pytest.raises(ProcessLookupError):
            os.kill(worker, 0)


def test_an_error_in_the_process_reaches_the_caller():
    background = Background()
    background.start()
    background.submit(background.compute, int, "seven")
    with pytest.raises(ValueError, match="seven"):
        background.wait()
    background.close()


def test_it_serves_a_thread_that_outlives_the_main_one():
    program = """
import threading
from fastgman.utils.background import Background
def train():
    threading.main_thread().join()
    background = Background()
    background.start()
    background.submit(lambda: print(background.compute(abs, -7)))
    background.close()
threading.Thread(target=train).start()
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True).stdout.strip() == b"7"
