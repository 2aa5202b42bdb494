"""Bars on a terminal. In a log, a line at most every ten seconds."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .console import printable

_SECONDS_BETWEEN_LINES = 10


class Bars:
    """A row for each subject that is in hand, with its stage. Any thread may update them."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[count]}"),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True, emoji=False),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),  # or else what is piped would land on the terminal
            disable=not sys.stderr.isatty(),
        )
        self._rows: dict[str, tuple[str, Any]] = {}
        self._lock = threading.Lock()
        self._last_line = self._display.get_time()

    def __enter__(self) -> "Bars":
        if not self._display.disable:
            self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._display.disable:
            self._display.stop()

    def update(self, subject: str, stage: str, done: int = 0, total: int = 0, line: str = "") -> None:
        """A total of 0 is unknown. `line` says it in other words, for a log."""
        text, count = printable(f"{subject}: " * bool(subject) + stage), f"{done} of {total}" * bool(total)
        with self._lock:
            if subject not in self._rows or self._rows[subject][0] != stage:
                self._remove(subject)
                self._rows[subject] = stage, self._display.add_task(text, total=None, count=count)
            self._display.update(self._rows[subject][1], completed=done, total=total or None, count=count)
            if self._display.disable and self._display.get_time() - self._last_line > _SECONDS_BETWEEN_LINES:
                self._last_line = self._display.get_time()
                print(line or f"{text} {count}".rstrip(), file=sys.stderr)

    def finish(self, subject: str) -> None:
        with self._lock:
            self._remove(subject)

    def compiled(self, done: int, total: int) -> None:
        stage = "Compiling kernels" if done < total else "Linking"
        self.update("", stage, done, total, f"Compiled {done} of {total} kernels")

    def _remove(self, subject: str) -> None:
        if subject in self._rows:
            self._display.remove_task(self._rows.pop(subject)[1])


@contextlib.contextmanager
def compile_progress() -> Iterator[Callable[[int, int], None]]:
    with Bars() as bars:
        bars.update("", "Reading the model")
        yield bars.compiled
