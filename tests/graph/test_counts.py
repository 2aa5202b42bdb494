"""What each step says that it computes and moves."""

import numpy as np
import pytest
from cases import Builder

from benchmarks.graphs import convolution_graph, lower
from voxc.ir.operators import Convolution, TransposedConvolution
from voxc.target import load_target

TARGET = load_target("x86-avx2")
LAYER = {"batch": 1, "channels": 16, "filters": 16, "volume": (8, 8, 8)}
PADDED = {"kernel": (3, 3, 3), "before": (1, 1, 1), "after": (1, 1, 1)}
TENSOR, TAP = 16 * 8**3 * 4, 16 * 16 * 4  # bytes


def summaries(operator, dtype="float32", channels_last=True, **settings):
    graph = convolution_graph(operator, np.ones(operator.weight_shape, dtype), None, channels_last)
    return [step.summary for step in lower(graph, TARGET, **settings).run]


def test_winograd_does_less_arithmetic_and_reads_more_weights():
    (direct,), (winograd,) = (summaries(Convolution(**LAYER, **PADDED), algorithm=each) for each in ("direct", "auto"))
    assert direct.flops <= direct.done_flops < 1.5 * direct.flops
    assert direct.flops / 8 <= winograd.done_flops < direct.flops / 2  # 216 multiplications for 1728, at best
    assert (direct.read_bytes, direct.written_bytes) == (TENSOR + 27 * TAP, TENSOR)
    assert TENSOR + 27 * TAP < winograd.read_bytes <= TENSOR + 216 * TAP


def test_voxels_that_a_stride_skips_are_not_read():
    (summary,) = summaries(Convolution(**LAYER, kernel=(1, 1, 1), stride=(2, 2, 1)))
    assert (summary.read_bytes, summary.written_bytes) == (TENSOR // 4 + TAP, TENSOR // 4)


def test_each_phase_writes_only_its_part():
    operator = TransposedConvolution(**LAYER, kernel=(3, 1, 1), stride=(2, 1, 1))
    assert sorted(summary.written_bytes for summary in summaries(operator)) == [TENSOR, TENSOR * 9 // 8]


@pytest.mark.parametrize(("dtype", "least", "most"), [("float32", 1, 1.5), ("float64", 2, 3), ("int32", 0, 0)])
def test_arithmetic_counts_as_float32s_and_only_in_the_lanes_that_exist(dtype, least, most):
    operator = Convolution(**LAYER | {"channels": 2, "filters": 2, "volume": (6, 6, 4)}, **PADDED)
    (summary,) = summaries(operator, dtype, channels_last=False, algorithm="direct")
    assert least * summary.flops <= summary.done_flops <= most * summary.flops


def test_a_broadcast_operand_and_one_that_is_read_twice_count_once():
    b = Builder(0)
    x = b.input(b.normal((1, 16, 8, 8, 8)))
    b.graph.outputs["y"] = b.binary("multiply", b.binary("add", x), x)
    (step,) = lower(b.graph, TARGET).run
    assert (step.summary.done_flops, step.summary.read_bytes, step.summary.written_bytes) == (
        0,
        TENSOR + 16 * 4,
        TENSOR,
    )
