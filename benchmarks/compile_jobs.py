"""Run by a checkout's own Python, in its root: compiles a JSON file's layers, and prints the seconds of each.

It may meet any checkout, so of voxc it uses only the public names, and those that `benchmarks/layers.py` imports.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import voxc
from voxc_runtime import Module


def compiler_of(job: dict[str, Any]) -> Callable[[], Module]:
    layers = importlib.import_module("benchmarks.layers")
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in job["operator"].items()}
    operator = (layers.TransposedConvolution if job["transposed"] else layers.Convolution)(**fields)
    last, algorithm = job["layout"] == "channels-last", job["algorithm"]
    if job["gradient"] is None:
        random = np.random.default_rng(0)
        weight, bias = (
            random.standard_normal(shape, np.float32) for shape in (operator.weight_shape, operator.filters)
        )
        return partial(layers.convolution_module, operator, weight, bias, channels_last=last, algorithm=algorithm)

    x, dy = (
        np.moveaxis(np.empty((batch, *volume, channels), np.float32), -1, 1) if last else (batch, channels, *volume)
        for batch, channels, *volume in (operator.input_shape, operator.output_shape)
    )
    name = f"conv{'_transpose' * job['transposed']}3d_{job['gradient']}"
    arrays = (operator.input_shape if job["gradient"] == "input" else x, operator.weight_shape, dy)
    settings = {"stride": operator.stride, "padding": operator.before, "dilation": operator.dilation}
    return partial(voxc.compile_op, name, *arrays, **settings, groups=operator.groups, algorithm=algorithm)


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())  # that checkout's benchmarks
    importlib.import_module("voxc.pipeline"), importlib.import_module("tvm")  # off the first layer's clock
    for path, job in json.loads(Path(sys.argv[1]).read_text()).items():
        compile_ = compiler_of(job)
        start = time.perf_counter()
        compile_().save(path)
        print(time.perf_counter() - start)
