"""The `voxc` command. Only `compile`, `tune`, `serve`, `demo` and a first `bench --profile` import TVM."""

import sys


def main() -> None:
    try:
        from voxc_runtime._toolchain import run_app

        from .commands import app
    except KeyboardInterrupt:
        sys.exit(130)
    run_app(app, "voxc")
