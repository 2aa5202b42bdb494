"""Small models for the tuner, and ways to run it."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time

import onnx
from models import Net

from voxc.autotune.tasks import extract_tasks
from voxc.frontend.models import import_model
from voxc.records.file import parse_records
from voxc.target import load_target

HOST = load_target("host")


def layer(channels=16, size=(4, 6, 6), kernel=3):
    net = Net()
    y = net.conv(net.input((1, channels, *size)), 16, kernel)
    return net.model(y), net.feeds


def save_pointwise(path):
    """One kernel, which compiles quickly."""
    onnx.save(layer(size=(2, 4, 8), kernel=1)[0], path)
    return path


def tasks_of(model, target=HOST):
    return extract_tasks(import_model(model), target)


def convolution_task(model):
    (task,) = (task for task in tasks_of(model) if task.kernel.weights)
    return task


class BuildersHere:
    """Spares the seconds that a worker takes to start."""

    def __init__(self, folder=None):
        pass

    def build(self, builds, deadline):
        return [build() for build in builds]

    def close(self):
        pass


def records_in(path):
    return parse_records(path.read_bytes(), "")[0] if path.exists() else []


@contextlib.contextmanager
def background(folder, *arguments):
    """A Python process with all that it starts. It cannot import PyTorch, which TVM would spend seconds on."""
    hidden = folder / "hidden"
    hidden.mkdir(exist_ok=True)
    (hidden / "torch.py").write_text("raise ImportError")
    environment = os.environ | {"PYTHONPATH": str(hidden), "TMPDIR": str(folder)}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(holds, patience=180):
    end = time.monotonic() + patience
    while not holds():
        assert time.monotonic() < end
        time.sleep(0.05)


NEVER = math.inf
