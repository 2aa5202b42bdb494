import gc
import os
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


def pytest_runtest_setup():
    """It would lower the default count of threads, and Dask's local cluster leaves it set."""
    os.environ.pop("OMP_NUM_THREADS", None)


def pytest_collection_finish():
    """Spares every later collection the objects of PyTorch, TVM and ONNX."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, which installs what the tests need, a skip fails unless its reason starts with "hardware:"."""
    report = yield
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith("hardware:"):
            report.outcome, report.longrepr = "failed", f"skipped, and not for the machine's hardware: {reason}"
    return report


pytest_make_collect_report = pytest_runtest_makereport  # for a whole file that skips
