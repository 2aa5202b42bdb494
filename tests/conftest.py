import gc
import tempfile

import pytest


def pytest_configure(config):
    """Give each run an empty kernel cache, which its xdist workers inherit and share."""
    if hasattr(config, "workerinput"):
        return
    folder = tempfile.TemporaryDirectory(prefix="voxc-cache-")
    environment = pytest.MonkeyPatch()
    environment.setenv("VOXC_CACHE_DIR", folder.name)
    environment.setenv("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime otherwise sends usage data
    environment.setenv("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin in every process that a test starts
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(environment.undo)


def pytest_collection_finish():
    """Spares every later collection the objects of PyTorch, TVM and ONNX."""
    gc.freeze()
