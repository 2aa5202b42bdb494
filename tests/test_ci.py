"""What `.ci/run` makes of a skip."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

SKIPS = """
import pytest
def test_no_gpu(): pytest.skip("hardware: no GPU")
def test_no_tool(): pytest.skip("no tool")
@pytest.mark.skipif(True, reason="no package")
def test_no_package(): pass
"""


def test_only_hardware_excuses_a_skip(tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_some.py").write_text(SKIPS)
    (tmp_path / "test_all.py").write_text("import pytest\npytest.importorskip('no_such_package')")
    command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors"]
    environment = os.environ | {"CI": "true", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ended.returncode == 1 and re.search("1 failed, 1 skipped, 2 errors", ended.stdout), ended.stdout
