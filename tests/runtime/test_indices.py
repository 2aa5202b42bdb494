"""An index out of range ends the call with an error, as in PyTorch and ONNX Runtime."""

import numpy as np
import onnx
import pytest
import torch
from cuda_cases import emulated
from emulated import run_module
from models import Net, reference
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from test_cuda_runtime import WithInterface
from torch import nn
from torch.nn import functional

import voxc
from voxc_runtime import VoxcError

DATA = np.arange(12, dtype=np.float32).reshape(4, 3)
FAR = [2**31, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)]


def model(operator, indices, updates=None, data=DATA.shape, **attributes):
    """One node named "pick", whose indices are an input of this shape, or else are these constants."""
    inputs, constants = [helper.make_tensor_value_info("x", TensorProto.FLOAT, data)], []
    if isinstance(indices, np.ndarray):
        constants.append(numpy_helper.from_array(indices, "i"))
    else:
        inputs.append(helper.make_tensor_value_info("i", TensorProto.INT64, indices))
    constants += [numpy_helper.from_array(np.ones(updates, np.float32), "u")] if updates else []
    node = helper.make_node(operator, ["x", "i", *["u"] * bool(updates)], ["y"], "pick", **attributes)
    graph = helper.make_graph([node], "g", inputs, [helper.make_empty_tensor_value_info("y")], constants)
    return onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]))


def expected(one_node, indices):
    return ReferenceEvaluator(one_node).run(None, {"x": DATA, "i": indices})[0]


@pytest.mark.parametrize(
    ("operator", "shape", "updates", "attributes", "last_size"),
    [
        ("Gather", (), None, {}, 4),
        ("Gather", (5, 41), None, {"axis": 1}, 3),
        ("GatherElements", (1, 3), None, {}, 4),
        ("GatherND", (1, 2), None, {}, 3),
        ("ScatterElements", (4, 1), (4, 1), {"axis": 1}, 3),
        ("ScatterND", (1, 2), (1,), {}, 3),
    ],
)
def test_an_onnx_operator_takes_just_the_indices_in_range(operator, shape, updates, attributes, last_size):
    one_node = model(operator, shape, updates, **attributes)
    module, indices = voxc.compile(one_node), np.zeros(shape, np.int64)
    assert [spec.name for spec in module.outputs] == ["y"]
    for bad in (last_size, -last_size - 1, *FAR):
        indices.flat[-1] = bad
        with pytest.raises(IndexError, match="'pick' got an index that is out of range") as caught:
            module(DATA, indices)
        assert isinstance(caught.value, VoxcError)
        for good in (last_size - 1, -last_size):
            indices.flat[-1] = good
            np.testing.assert_array_equal(module(DATA, indices), expected(one_node, indices))


@pytest.mark.parametrize("bad", [4, -5])
def test_a_constant_index_out_of_range_is_refused(bad):
    with pytest.raises(VoxcError, match="has an index outside its input"):
        voxc.compile(model("Gather", np.int64([0, bad])))


@pytest.mark.parametrize("operator", ["RoiAlign", "MaxRoiPool"])
def test_a_region_names_a_sample_that_exists(operator):
    net = Net(opset=16)
    x = net.input((2, 1, 4, 4))
    if operator == "RoiAlign":
        y = net.RoiAlign(x, np.float32([[0, 0, 3, 3]]), net.input(sample := np.int64([1])))
    else:
        y = net.MaxRoiPool(x, net.input(sample := np.float32([[1, 0, 0, 3, 3]])), pooled_shape=[2, 2])
    module = voxc.compile(net.model(y))
    np.testing.assert_allclose(module(*net.feeds.values()), reference(net.model(y), net.feeds)[y], rtol=1e-5)
    for sample.flat[0] in (2, -1):
        with pytest.raises(IndexError, match="a size of 2"):
            module(*net.feeds.values())


def test_the_range_follows_an_open_size():
    module = voxc.compile(model("Gather", ("K",), data=("N", 3)), typical_shapes={"x": (4, 3), "i": (2,)})
    np.testing.assert_array_equal(module(DATA, np.int64([3, -4, 1])), DATA[[3, -4, 1]])
    with pytest.raises(IndexError, match="a size of N"):
        module(DATA[:3], np.int64([0, 0, 0, 0, 3]))


def test_a_program_in_c_gets_a_status_and_touches_no_other_memory():
    module = voxc.compile(model("ScatterElements", (1, 3), (1, 3)))
    assert run_module(module, [DATA, np.int64([[3, 0, -1]])])[0][3].tolist() == [1, 10, 1]
    for at_start, bad in ((False, 4), (True, -5)):
        with pytest.raises(AssertionError, match=r"status 8\b"):
            run_module(module, [DATA, np.int64([[0, bad, 0]])], at_start)


def test_a_gpu_reports_it_when_the_call_waits():
    with emulated():
        module = voxc.compile(model("Gather", (2,)), "cuda-sm90")
        with pytest.raises(IndexError, match="'pick' got an index"):
            module(DATA, np.int64([1, 4]))
        np.testing.assert_array_equal(module(DATA, np.int64([1, -1])), DATA[[1, -1]])


def test_a_call_that_only_queues_its_work_takes_the_nearest_index():
    with emulated():
        module = voxc.compile(model("Gather", (2,)), "cuda-sm90")
        x, indices, y = (WithInterface(module, values) for values in (DATA, np.int64([-9, 9]), DATA[:2] * 0))
        module.run({"x": x, "i": indices}, {"y": y}, stream=0)
        np.testing.assert_array_equal(y.numpy(), DATA[[0, 3]])
        with pytest.raises(IndexError):
            module.run({"x": x, "i": indices}, {"y": y})


def test_a_saved_gradient_of_max_pooling_checks_its_indices():
    gradient, indices = np.ones((1, 2, 1, 1, 1), np.float32), np.int64([7, 0]).reshape(1, 2, 1, 1, 1)
    module = voxc.compile_op("max_pool3d_backward", gradient, indices, (1, 2, 2, 2, 2))
    assert np.flatnonzero(module(gradient, indices)).tolist() == [7, 8]
    for step in (1, -1):
        with pytest.raises(IndexError, match="a size of 8"):
            module(gradient, indices + step)


PYTORCH = {
    "embedding": lambda x, i: functional.embedding(i, x),
    "index_select": lambda x, i: x.index_select(0, i.int()),
    "gather": lambda x, i: x.gather(0, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 7.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i[None], x[:1]),
    "index_add": lambda x, i: x.index_add(0, i, x[:2], alpha=2),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 7.0),
    "index": lambda x, i: x[i],
    "index of two axes": lambda x, i: x.T[i * 0 + 1, i],
    "index_put": lambda x, i: x.T.index_put((i * 0 + 1, i), x[0, :2]),
    "take": lambda x, i: x[:, 0].take(i),
    "one_hot": lambda x, i: functional.one_hot(i, 4) + x[0, 0],
    "max_unpool": lambda x, i: functional.max_unpool2d(x[:2, :1, None], i.flip(0)[:, None, None], 2),
    "cross_entropy": lambda x, i: functional.cross_entropy(x.T[:2], i),
}


@pytest.fixture(scope="module")
def all_operators():
    """One graph, since tracing is slow. Each operator has a row of the indices."""

    def each(x, indices):
        return [function(x, row) for function, row in zip(PYTORCH.values(), indices.unbind(), strict=True)]

    compiled = torch.compile(each, backend="voxc", fullgraph=True)
    return lambda *arrays: compiled(*map(torch.from_numpy, arrays))


@pytest.mark.parametrize("name", PYTORCH)
def test_an_operator_of_pytorch_takes_the_indices_that_pytorch_takes(all_operators, name):
    number, refused = list(PYTORCH).index(name), 0
    for last in (-5, -4, -1, 0, 3, 4, 1000):
        indices = np.int64([[1, 2]] * len(PYTORCH))
        indices[number, 1] = last
        try:
            wanted = PYTORCH[name](torch.from_numpy(DATA), torch.from_numpy(indices[number]))
        except (IndexError, RuntimeError):
            refused += 1
            with pytest.raises(IndexError, match="out of range"):
                all_operators(DATA, indices)
        else:
            np.testing.assert_allclose(all_operators(DATA, indices)[number], wanted, rtol=1e-6)
    assert 0 < refused < 7


def test_torch_compile_raises_an_index_error_and_goes_on():
    table = nn.Embedding(5, 3).eval()
    compiled = torch.compile(table, backend="voxc")
    with torch.no_grad():
        for bad in (5, -1):
            with pytest.raises(IndexError, match="a size of 5"):
                compiled(torch.tensor([0, bad]))
        assert compiled(torch.tensor([4, 0])).equal(table.weight[[4, 0]])
