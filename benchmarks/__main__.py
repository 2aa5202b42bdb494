import os
import sys

# glibc reads these at start-up. Without them page faults make PyTorch up to 4 times slower, which would flatter voxc.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}

if __name__ == "__main__":
    if not MALLOC.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | MALLOC)

    from voxc_runtime._toolchain import run_app

    from .commands import app

    run_app(app, "python -m benchmarks")
