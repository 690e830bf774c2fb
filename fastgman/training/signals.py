"""Letting a step finish before Ctrl-C or SIGTERM takes effect."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Yields the list of stop signals received so far. The first is raised again on leaving."""
    received: list[int] = []
    stops = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {stop: handler for stop in stops if (handler := signal.getsignal(stop)) not in (signal.SIG_IGN, None)}
    for stop in handlers:
        signal.signal(stop, lambda number, frame: received.append(number))
    try:
        yield received
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
    if received:
        signal.raise_signal(received[0])
