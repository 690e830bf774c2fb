"""Work beside the training thread."""

import os
import signal

import pytest

from fastgman.utils.background import Background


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
