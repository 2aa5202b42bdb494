"""The verifier names a broken graph, views describe the same memory as NumPy's, and passes leave their input alone."""

import numpy as np
import pytest
from cases import RELU, Builder, runnable
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.graphs import lower
from voxc.ir.graph import Fused, Graph, Node, Tensor
from voxc.ir.operators import Concat, Convolution, Permute, Reshape
from voxc.ir.scalar import Elementwise, Step
from voxc.ir.text import graph_text
from voxc.ir.verify import verify
from voxc.ir.view import View

X, Y, OTHER = (Tensor((1, 2, 3), "float32") for _ in range(3))
LAYER = Convolution(batch=1, channels=2, filters=4, volume=(1, 1, 3), kernel=(1, 1, 1))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([], "nothing writes the output 'y'"),
        ([Node(RELU, [OTHER], [Y]), Node(RELU, [X], [OTHER])], "nothing has written"),
        ([Node(RELU, [X], [Y])] * 2, "has a value already"),
        ([Node(RELU, [X, X], [Y])], "cannot make"),
        ([Node(Elementwise(1, (Step("relu", (1,)),)), [X], [Y])], "cannot make"),
        ([Node(Elementwise.of("add"), [X, Tensor.constant([[[1, 2]]], "float32")], [Y])], "cannot make"),
        ([Node(Permute((0, 2, 1)), [X], [Y])], "cannot make"),
        ([Node(Concat(1), [X, X], [Y])], "cannot make"),
        ([Node(LAYER, [X, Tensor.constant(np.ones((4, 2, 1)), "float32")], [Y])], "cannot make"),
        ([Node(Reshape(), [Tensor.constant(np.ones(6), "int32")], [Y])], "mixes dtypes"),
        ([Node(Reshape(), [X], [Y], epilogue=Fused(RELU))], "an epilogue that does not fit"),
    ],
)
def test_a_broken_graph_is_named(nodes, message):
    with pytest.raises(AssertionError, match=f"after a pass, .*{message}"):
        verify(Graph({"x": X}, {"y": Y}, nodes), "a pass")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.data())
def test_a_view_through_a_reshape_finds_the_same_elements(shape, data):
    order = tuple(data.draw(st.permutations(range(len(shape)))))
    cut = data.draw(st.integers(0, len(shape) - 1))
    merged = (*shape[:cut], int(np.prod(shape[cut : cut + 2])), *shape[cut + 2 :])
    view = View.in_order(shape, order, "int32")
    assert view.has_order(view.order)
    offsets = np.zeros(shape, int) + view.offset(np.indices(shape))
    assert sorted(offsets.ravel()) == list(range(view.span))
    if seen := view.seen_through(Reshape(), merged):
        np.testing.assert_array_equal(np.zeros(merged, int) + seen.offset(np.indices(merged)), offsets.reshape(merged))
    else:
        assert len(set(np.diff(offsets.reshape(merged), axis=cut).ravel())) > 1


def test_each_pass_is_dumped_and_leaves_its_graph_as_it_was(tmp_path):
    b = Builder(0)
    graph = b.finished([b.activation(b.norm(b.binary("multiply", b.conv(b.input(b.normal((1, 2, 2, 2, 2))), 2, 1))))])
    before = graph_text(graph)
    lower(graph, runnable("x86-avx2"), dump=tmp_path)
    dumps = [path.read_text() for path in sorted(tmp_path.glob("graph-*.txt"))]
    assert graph_text(graph) == before == dumps[0]
    assert len(dumps) == 10
    assert ["multiply" in dumps[1], "= instance norm" in dumps[1], "= statistics" in dumps[3]] == [False, True, True]
