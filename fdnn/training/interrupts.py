"""Deferring SIGTERM and SIGINT to the end of a step, where the trainer can write a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class TrainingInterrupted(KeyboardInterrupt):
    """A signal stopped the run, after it had written a checkpoint."""


@contextmanager
def defer_stop_signals(is_stop_requested: threading.Event) -> Iterator[None]:
    """Sets the event on SIGTERM or SIGINT. A SIGINT after that raises KeyboardInterrupt, in case a step hangs."""

    def request_stop(_number: int, _frame: object) -> None:
        is_stop_requested.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    is_main_thread = threading.current_thread() is threading.main_thread()  # no other thread may set a handler
    numbers = (signal.SIGTERM, signal.SIGINT) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, request_stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
