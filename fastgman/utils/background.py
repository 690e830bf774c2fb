"""Doing work beside a thread that must not be held up."""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from importlib import import_module
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")

_SERVE = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from {__name__} import _serve; _serve()"


class Background:
    """Runs jobs in order: at once, or after `start` on a thread. A job's error is raised by a later call.

    Jobs should mostly wait for the disk. While a thread runs Python, each torch call on another can wait 5 ms for the
    GIL, so a job hands such work to `compute`, which has a process for it.
    """

    def __init__(self) -> None:
        self._thread: Thread | None = None  # A ThreadPoolExecutor refuses jobs once the main thread has ended.
        self._queue: SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        self._jobs: deque[tuple[Callable[..., None], Future[None]]] = deque()

    def start(self, *modules: str) -> None:
        """The process imports the `modules` at once, so that no call waits for that."""
        if self._thread is None:
            self._thread = Thread(target=self._work, name="fastgman-writer", daemon=True)
            self._thread.start()
            self.submit(self._start_process, modules)

    def submit(self, job: Callable[..., None], *args: Any) -> None:
        if self._thread is None:
            job(*args)
            return
        outcome: Future[None] = Future()
        self._queue.put((partial(job, *args), outcome))
        self._jobs.append((job, outcome))
        while self._jobs and self._jobs[0][1].done():
            self._jobs.popleft()[1].result()

    def wait(self, job: Callable[..., None] | None = None) -> None:
        """Until every job so far is done, or every call of one function."""
        while any(job in (None, each) for each, _ in self._jobs):
            self._jobs.popleft()[1].result()

    def close(self) -> None:
        """Let the jobs finish, and leave no thread and no process. Only `wait` reports the jobs' errors."""
        if self._thread:
            self._queue.put(None)
            self._thread.join()
        self._thread = None
        self._jobs.clear()
        self._end_process()

    def compute(self, function: Callable[..., T], *args: Any) -> T:
        """For a job to call. The function must have no effects, and its module should not import torch."""
        if process := self._process:
            assert process.stdin
            assert process.stdout
            try:
                pickle.dump((function, args), process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
                return pickle.load(process.stdout)
            except Exception:  # The process was killed, or the function raised, as it will again below.
                self._end_process()
        return function(*args)

    def _work(self) -> None:
        for job, outcome in iter(self._queue.get, None):
            try:
                outcome.set_result(job())
            except BaseException as error:
                outcome.set_exception(error)

    def _start_process(self, modules: tuple[str, ...]) -> None:
        """Not through multiprocessing, which would either fork CUDA's state or run the user's script again."""
        if not sys.executable or getattr(sys, "frozen", False):
            return
        with suppress(OSError):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, *modules],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent, which then still needs this process to save.
            )
            assert self._process.stdin
            pickle.dump(sys.path, self._process.stdin)

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(OSError):
                process.communicate()


def _serve() -> None:
    """Answer calls until the parent has gone, which ends the input."""
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    for module in sys.argv[1:]:
        import_module(module)
    while True:
        function, args = pickle.load(sys.stdin.buffer)
        pickle.dump(function(*args), answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
