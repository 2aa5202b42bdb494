"""The time and peak memory of `voxc segment` on a whole CT scan with many classes."""

import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
from onnx import TensorProto, helper, numpy_helper

import voxc
from voxc_runtime import Module, VoxcError
from voxc_runtime._system.host import processor_name

from .models import _PRINT_PEAK, _VOXC, as_a_user

SCAN, WINDOW, CLASSES = (512, 512, 300), (96, 96, 96), 105


def benchmark_whole_scan(convention: str, threads: int) -> str:
    """The model is pointwise, so the blending is what is measured, and each voxel's label is known: its value."""
    values = np.random.default_rng(0).integers(CLASSES, size=SCAN, dtype=np.int16)
    with tempfile.TemporaryDirectory() as folder:
        module, scan, labels = (str(Path(folder, name)) for name in ("m.voxc", "scan.nii", "labels.nii"))
        _nearest_class().save(module)
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), scan)  # type: ignore[no-untyped-call]
        options = ["--convention", convention, "--threads", str(threads)]
        start = time.perf_counter()
        kib = as_a_user(
            [sys.executable, "-c", _PRINT_PEAK, *_VOXC, "segment", module, "-i", scan, "-o", labels, *options]
        )
        seconds = time.perf_counter() - start
        if not np.array_equal(nibabel.Nifti1Image.from_filename(labels).dataobj, values):
            raise VoxcError("the label map is wrong, so there is nothing to report")
    return (
        f"{'x'.join(map(str, SCAN))}, {CLASSES} classes, window {WINDOW[0]}^3, {convention}: {seconds:.1f} s, "
        f"peak memory {1024 * int(kib) / 1e9:.2f} GB ({processor_name()}, threads: {threads})"
    )


def _nearest_class() -> Module:
    """k x - k^2 / 2 is largest where k is x."""
    k = np.arange(CLASSES, dtype=np.float32)
    weights = [numpy_helper.from_array(k.reshape(-1, 1, 1, 1, 1), "w"), numpy_helper.from_array(-k * k / 2, "b")]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, (1, 1, *WINDOW))
    node = helper.make_node("Conv", ["x", "w", "b"], ["y"])
    graph = helper.make_graph([node], "nearest class", [x], [helper.make_empty_tensor_value_info("y")], weights)
    return voxc.compile(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]))
