"""A command that is told to stop cleans up as it does after Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from .._system.process import TERMINATIONS


@contextlib.contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """SIGTERM and its like interrupt the block, and then end the process as they would have."""
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # `timeout` sends two, and the second must not stop the cleaning up
            raise KeyboardInterrupt

    numbers = TERMINATIONS if threading.current_thread() is threading.main_thread() else ()
    taken = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]  # nohup ignores SIGHUP
    try:
        for number in taken:
            signal.signal(number, interrupt)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
