"""Runs the `voxc` command in this process."""

import contextlib
import io
import sys
from dataclasses import dataclass
from unittest import mock

import pytest

from voxc.cli import main


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str


def voxc(*arguments, status=0):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["voxc", *map(str, arguments)]),
        mock.patch.object(sys, "excepthook", sys.excepthook),  # Typer replaces it
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    outcome = Outcome(ending.value.code, out.getvalue(), err.getvalue())
    assert outcome.status == status, outcome
    return outcome


def failure(*arguments):
    """The one line that an expected failure prints."""
    (line,) = voxc(*arguments, status=1).err.splitlines()
    assert line.startswith("error: ")
    return line
