"""The programs and files of earlier releases, in `releases/`, still work."""

import platform
import runpy
from pathlib import Path

import pytest

PROGRAMS = sorted(Path(__file__).with_name("releases").glob("*/program.py"))
USES = {f"{path.parent.name}-{use.__name__}": use for path in PROGRAMS for use in runpy.run_path(str(path))["USES"]}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="hardware: the stored modules are for x86-64")
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_what_worked_still_works(use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LD_RUN_PATH", "$ORIGIN/new")  # a new export has sonames, so a program that links it needs this
    use()
