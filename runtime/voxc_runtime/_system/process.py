"""Other processes, and how this one ends."""

import faulthandler
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

if sys.platform == "win32":
    from .windows import crash_quietly

    TERMINATIONS: tuple[int, ...] = (signal.SIGTERM, signal.SIGBREAK)
    # For `subprocess`: Ctrl-C does not reach the child.
    SHIELDED: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    import resource

    TERMINATIONS: tuple[int, ...] = (signal.SIGTERM, signal.SIGHUP)
    SHIELDED: dict[str, Any] = {"start_new_session": True}

    def crash_quietly() -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


_WINDOWS_FAULTS = 0xC000_0000  # and above


def expect_trouble(seconds: float) -> None:
    """This process ends by then, even inside native code, and a crash leaves no core file and opens no dialog."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    crash_quietly()


def crash_of(status: int) -> str | None:
    """What killed a process that ended with this status, if anything did."""
    if status < 0:
        return signal.strsignal(-status) or f"signal {-status}"
    return f"exception {status:#x}" if status >= _WINDOWS_FAULTS else None


def joined_command(words: Sequence[str]) -> str:
    """As the user would type it here."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def split_command(text: str) -> list[str]:
    """On Windows a backslash is part of a path."""
    return shlex.split(text.replace("\\", "\\\\") if sys.platform == "win32" else text)
