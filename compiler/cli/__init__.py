"""The `voxc` command. Only `compile`, `tune`, `serve` and `demo` import TVM."""

import sys


def main() -> None:
    try:
        from .commands import app
        from .console import run_app
    except KeyboardInterrupt:
        sys.exit(130)
    run_app(app, "voxc")
