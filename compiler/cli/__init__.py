"""The `voxc` command. Only `compile`, `tune`, `serve` and `demo` import TVM."""

import sys


def main() -> None:
    try:
        from voxc_runtime._toolchain import run_app

        from .commands import app
    except KeyboardInterrupt:
        sys.exit(130)
    run_app(app, "voxc")
