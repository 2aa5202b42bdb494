"""Runs Windows programs under Wine. As a script, it sets up Windows' Python with voxc's dependencies, in .venv."""

import os
import platform
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
HOME = ROOT / ".venv/windows"
PYTHON = HOME / "Pythön 3"  # every path has a space and an accent
MINGW = "x86_64-w64-mingw32-gcc"
_VERSION = "3.12"


def run(*command, cwd=None, feed=b"", check=True, **settings):
    """With pipes, since Python under Wine cannot start on other streams."""
    overrides = "ucrtbase,msvcp140=n,b;mscoree,mshtml,winemenubuilder.exe="  # Microsoft's libraries, and no installers
    own = {"WINEPREFIX": str(HOME / "prefix"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": overrides, "LC_ALL": "C.UTF-8"}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VOXC_"))}
    environment = inherited | own | {"DISPLAY": "", "TMPDIR": "/tmp"} | settings
    ended = subprocess.run(["wine", *command], cwd=cwd, env=environment, input=feed, capture_output=True, timeout=900)
    assert not (check and ended.returncode), (ended.stdout + ended.stderr).decode("cp1252", "replace")
    return ended


def require():
    import pytest

    if platform.machine() != "x86_64":
        pytest.skip("hardware: Windows programs run only on x86-64")
    if not (shutil.which("wine") and shutil.which(MINGW) and (HOME / "prefix").exists()):
        pytest.skip("this test needs `apt install wine wine64 gcc-mingw-w64-x86-64-win32`, and `make windows`")


def _set_up():
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if not conda:
        sys.exit("Windows' Python comes from conda-forge; install micromamba, mamba or conda")
    shutil.rmtree(HOME, ignore_errors=True)
    create = [conda, "create", "--yes", "--quiet", "--prefix", HOME / "python", "--override-channels", "-cconda-forge"]
    subprocess.run([*create, f"python={_VERSION}"], env=os.environ | {"CONDA_SUBDIR": "win-64"}, check=True)
    (HOME / "python").rename(PYTHON)

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["verify"], "colorama"]
    wheels = [each.partition(";")[0] for each in wanted if "== 'darwin'" not in each]  # pip's markers are the host's
    where = ["--target", PYTHON / "Lib/site-packages", "--platform", "win_amd64", "--python-version", _VERSION]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", "--only-binary=:all:"]
    subprocess.run([*install, *where, *wheels], check=True)

    # Wine 8 hangs in WMI, and lacks the function from which Rust's libraries take random numbers.
    (PYTHON / "DLLs/_wmi.pyd").unlink()
    (HOME / "random.def").write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    subprocess.run([MINGW, "-shared", HOME / "random.def", "-o", PYTHON / "bcryptprimitives.dll"], check=True)
    run("winecfg", "/v", "win10")


if __name__ == "__main__":
    _set_up()
