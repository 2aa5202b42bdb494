"""Builds small ONNX models, and runs them on ONNX Runtime.

net = Net()
y = net.Relu(net.conv(net.input((1, 3, 8, 8, 8)), filters=16))
model, feeds = net.model(y), net.feeds
"""

import functools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Net:
    """Each ONNX operator is a method. Its inputs are names, None, or values, which become initializers."""

    def __init__(self, opset=20, seed=0, prefix=""):
        self.opset, self.prefix = opset, prefix  # the latter starts every name, so that nets can be joined
        self.random = np.random.default_rng(seed)
        self.feeds = {}  # a value for each input
        self.inputs, self.nodes, self.initializers = [], [], []

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self.node, operator)

    def normal(self, *shape, dtype="float32"):
        return np.asarray(self.random.standard_normal(shape)).astype(dtype)

    def input(self, value, name=None, declared=None):
        """`value` is an array, or the shape of a random float32 one. `declared` may hold unfixed dimensions."""
        value = value if isinstance(value, np.ndarray) else self.normal(*value)
        name = name or f"{self.prefix}x{len(self.inputs) or ''}"
        code = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, code, declared or value.shape))
        self.feeds[name] = value
        return name

    def constant(self, value):
        """Python's floats become float32."""
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        self.initializers.append(numpy_helper.from_array(array, f"{self.prefix}constant_{len(self.initializers)}"))
        return self.initializers[-1].name

    def node(self, operator, *inputs, outputs=1, **attributes):
        name = f"{self.prefix}{operator.lower()}_{len(self.nodes)}"
        names = ["" if value is None else value if isinstance(value, str) else self.constant(value) for value in inputs]
        results = [f"{name}:{number}" for number in range(outputs)]
        self.nodes.append(helper.make_node(operator, names, results, name, **attributes))
        return results[0] if outputs == 1 else results

    def conv(self, x, filters, kernel=3, bias=True, **attributes):
        """A convolution with random weights of unit gain, which keeps the size unless told otherwise."""
        described = self._described(self.model(x), x).tensor_type
        channels, rank = described.shape.dim[1].dim_value, len(described.shape.dim) - 2
        dtype = helper.tensor_dtype_to_np_dtype(described.elem_type)
        weights = self.normal(filters, channels // attributes.get("group", 1), *[kernel] * rank)
        weights = (weights / np.sqrt(weights[0].size)).astype(dtype)
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [kernel // 2] * 2 * rank)
        return self.Conv(x, weights, *([self.normal(filters, dtype=dtype)] if bias else []), **attributes)

    def model(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    @staticmethod
    def _described(model, name):
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        return next(value.type for value in (*graph.input, *graph.value_info, *graph.output) if value.name == name)


def reference(model, feeds):
    """ONNX Runtime's outputs, by name."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds)))


def assert_close(actual, expected, limit=2e-5):
    """Floats agree within `limit` of the largest finite value, with the same NaNs and infinities; the rest exactly."""
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol=0, atol=limit * largest)
