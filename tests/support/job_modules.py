"""Small networks that carry the job's kernels, and their twins without."""

import functools

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from window_modules import noise

from voxc.frontend.models import import_model
from voxc.options import Options
from voxc.pipeline import compile_graph
from voxc_runtime import Module
from voxc_runtime._files import Contents
from voxc_runtime._scans.recipe import Recipe

WINDOW = (6, 8, 10)
FEATURES = 20  # a vector and a part of one


@functools.cache
def network(classes, shape=(1, 1, *WINDOW), ending=None, seed=0, lead=0.0, normalises=True, **options):
    """A convolution, a norm and a head, whose first class has `lead` in its bias."""
    axes = len(shape) - 2
    weights = {
        "w": noise(seed, (FEATURES, shape[1], *[3] * axes)) / 4,
        "scale": 1 + noise(seed + 1, FEATURES) / 4,
        "shift": noise(seed + 2, FEATURES) / 4,
        "head": noise(seed + 3, (classes, FEATURES, *[1] * axes)) / 3,
        "bias": noise(seed + 4, classes) / 4 + lead * (np.arange(classes) == 0),
    }
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["a"], pads=[1] * 2 * axes),
        helper.make_node(
            *(("InstanceNormalization", ["a", "scale", "shift"]) if normalises else ("Identity", ["a"])), ["b"]
        ),
        helper.make_node("LeakyRelu", ["b"], ["c"]),
        helper.make_node("Conv", ["c", "head", "bias"], ["d"]),
        helper.make_node(ending or "Identity", ["d"], ["y"], **({"axis": 1} if ending == "Softmax" else {})),
    ]
    constants = [numpy_helper.from_array(values.astype(np.float32), name) for name, values in weights.items()]
    ports = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)], [helper.make_empty_tensor_value_info("y")]
    model = helper.make_model(
        helper.make_graph(nodes, "scorer", *ports, constants), opset_imports=[helper.make_opsetid("", 20)]
    )
    opened = {"x": shape} if any(isinstance(size, str) for size in shape) else None
    return compile_graph(
        import_model(model, opened, None, None, False), Options(algorithm="direct", **options), Recipe()
    )


def without_job(module):
    """As a module of an earlier release, which NumPy takes through a scan."""
    contents = module._contents
    variants = [{key: value for key, value in each.items() if key != "job"} for each in contents.manifest["variants"]]
    files = {name: contents.read(name) for name in contents.manifest["files"]}
    return Module(Contents.in_memory({**contents.manifest, "variants": variants}, files))
