"""Shows each kernel's best time while the search goes on."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.text import Text

if TYPE_CHECKING:
    from .tasks import Task

_LOG_PERIOD = 10  # seconds


@contextlib.contextmanager
def live_progress(tasks: "Sequence[Task]", trials: float) -> "Iterator[Callable[[Task], None]]":
    """On a terminal, a line for each kernel. In a log, a line when the kernel changes, and every ten seconds."""
    console, start = Console(stderr=True), time.monotonic()
    lines: dict[Task, str] = {}
    last_logged: tuple[Task | None, float] = (None, start)
    # Drawn only between timings, since a refreshing thread would disturb them.
    live = Live(Text("Measuring the defaults"), console=console, transient=True, auto_refresh=False)

    def update(task: "Task") -> None:
        nonlocal last_logged
        now, done = time.monotonic(), sum(each.trials for each in tasks)
        total = f"{done}{f' of {trials}' if math.isfinite(trials) else ''} trials in {now - start:.0f} s"
        lines.pop(task, None)
        lines[task] = _line(task)
        if sys.stderr.isatty():
            recent = list(lines.values())[-max(console.height - 3, 1) :]
            live.update(Text("\n".join([*recent, total]), no_wrap=True, overflow="ellipsis"), refresh=True)
        elif task is not last_logged[0] or now - last_logged[1] > _LOG_PERIOD:
            last_logged = task, now
            print(f"[{total}] {lines[task]}", file=sys.stderr, flush=True)

    with live if sys.stderr.isatty() else contextlib.nullcontext():
        yield update


def _line(task: "Task") -> str:
    default, name = task.default_seconds, ascii(task.summary.name)[1:-1]
    failed = sum(math.isinf(seconds) for seconds in task.measured.values())
    times = f"default {1000 * default:8.3f} ms, best {1000 * task.best_seconds:8.3f} ms"
    return f"{times}, {task.trials:3} trials{f' ({failed} failed)' if failed else ''}: {name} {task.summary.operator}"
