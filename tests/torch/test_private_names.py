"""PyTorch's private names stand in one file, which says which releases they were tried on."""

import re
import tomllib
from pathlib import Path

import pytest

from voxc.frontend.pytorch import private
from voxc_runtime import VoxcError

ROOT = Path(__file__).parents[2]


def test_each_name_is_in_this_release_and_in_no_other_file():
    assert all(getattr(private, name) is not None for name in private.NAMES)
    pattern = re.compile(r"(?<![\w\".])torch(\.\w+)*(\._[A-Za-z]|\.experimental| import _)")
    users = [path.name for path in (ROOT / "compiler").rglob("*.py") if pattern.search(path.read_text("utf-8"))]
    assert users == ["private.py"]


def test_a_name_that_has_moved_gets_a_message(monkeypatch):
    monkeypatch.setitem(private.NAMES, "moved", "torch._C:_has_moved")
    with pytest.raises(VoxcError, match=f"lacks torch._C._has_moved.*torch{private.TRIED}"):
        private.moved()


def test_pip_installs_a_release_that_was_tried():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    assert f"torch{private.TRIED}" in extras["torch"]
