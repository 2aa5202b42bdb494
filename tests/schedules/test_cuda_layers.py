"""The GPU's kernels of attention, products, rows and sampling, against float64 on the emulator."""

import os
import random
import warnings
from dataclasses import replace

import numpy as np
import pytest
from cases import LIMITS
from cuda_cases import GPU, needs_nvcc, run_emulated
from cuda_counts import run_counted
from layer_cases import Case, DenseCase, seen
from models import assert_close

from benchmarks.graphs import build_module, lower
from voxc.export.cuda import SpillWarning
from voxc.ir.graph import Graph, Node, Tensor
from voxc.ir.kernel import Applied
from voxc.ir.layers import Attention, LayerKernel, MatMul, RowNorm, Softmax
from voxc.ir.scalar import COPY
from voxc.ir.view import View
from voxc.records.knobs import Space
from voxc.schedules.choice import choose
from voxc.schedules.cuda.layers.attention import BlockAttention
from voxc.schedules.cuda.layers.matmul import PanelMatMul
from voxc.schedules.cuda.layers.rows import Rows
from voxc.target import load_target

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 1))))


def program_of(templates, target=GPU):
    """Of kernels that are independent, on flat arrays. One module for all of them is quicker to build."""
    graph = Graph({}, {}, [])
    for number, kernel in enumerate(templates):
        reads, writes = (
            {f"{name}_{number}": Tensor((view.span,), view.dtype) for name, view in views.items()}
            for views in kernel.signature
        )
        graph.inputs.update(reads)
        graph.outputs.update(writes)
        graph.nodes.append(Node(kernel, list(reads.values()), list(writes.values())))
    return lower(graph, target, forced={kernel: knobs for kernel, knobs in templates.items() if knobs})


def compare(cases, results):
    for case, result in zip(cases, results, strict=True):
        assert_close(seen(result, case.kernel.result), case.expected, LIMITS[case.dtype])


def inputs_of(cases):
    return [array for case in cases for array in case.arrays]


@seeds
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("layer", ["attention", "matmul", "rows", "grid_sample"])
def test_random_layers(layer, dtype, seed):
    """The first keeps its default knobs."""
    rng, cases = random.Random(seed), [getattr(Case((layer, seed, number), dtype), layer)() for number in range(3)]
    templates = {case.kernel: next(iter(Space(case.kernel, GPU).sample(1, rng)), None) for case in cases[1:]}
    program = program_of({cases[0].kernel: None} | templates)
    compare(cases, run_emulated(program, inputs_of(cases), rng.random() < 0.5))


def check(knobs_of_cases):
    cases = [case for case, _ in knobs_of_cases]
    compare(cases, run_emulated(program_of({case.kernel: knobs for case, knobs in knobs_of_cases}), inputs_of(cases)))


def attending(dtype, q, k, v, zeroed="none"):
    case = DenseCase((), dtype)
    views, (q, k, v) = zip(*map(case.input, (q, k, v)), strict=True)
    weights = (q @ k.mT * (scale := q.shape[-1] ** -0.5)).softmax(-1)
    weights = weights.nan_to_num(0) if zeroed == "nan" else weights
    return case.finish(Attention(scale, COPY, ((len(q),),) * 3, zeroed), views, weights @ v, has_epilogue=False)


def test_large_scores_of_a_wide_head_keep_their_digits():
    """Scores of about 30, for which the 16 bits of two parts are too few."""
    normal = np.random.default_rng(0).standard_normal
    case = attending("float32", normal((1, 16, 512)) * 15, normal((1, 40, 512)), normal((1, 40, 512)))
    check([(case, BlockAttention(True, 16, 1, 4, 16, 512, 512))])


def test_long_sums_of_one_sign_do_not_drift():
    random = np.random.default_rng(0).random
    blank = attending("float32", np.zeros((1, 8, 8)), np.zeros((1, 6000, 8)), np.full((1, 6000, 8), 0.7))
    product = DenseCase((), "float32")
    (left, a), (right, b) = product.input(random((16, 4096))), product.input(random((4096, 16)))
    product.finish(MatMul(), [left, right], a @ b, has_epilogue=False)
    check([(blank, BlockAttention(True, 16, 1, 1, 64, 16, 16)), (product, PanelMatMul(True, 16, 16, (1, 1), 64))])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_nans_and_infinities(dtype):
    """They stay in their rows and columns, on tensor cores too, where an infinity is split and sizes are padded."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 4, 21, 12))
    q[0, 7, 1], k[1, 20, 0], v[2, 9, 3], v[2, 20, 5], v[3, 0, 11], q[3, 8] = (
        np.nan,
        np.inf,
        np.nan,
        np.inf,
        -np.inf,
        np.nan,
    )
    attention = BlockAttention(True, 16, 2, 1, 16, 16, 16)
    cases = [(attending(dtype, q, k, v, zeroed), attention) for zeroed in ("none", "nan")]
    product = DenseCase((), dtype)
    (left, a), (right, b) = product.input(k), product.input(v.swapaxes(1, 2))
    cases.append(
        (product.finish(MatMul(), [left, right], a @ b, has_epilogue=False), PanelMatMul(True, 16, 16, (2, 1), 16))
    )
    for axis in (1, 2):
        view, x = (rows := DenseCase((), dtype)).input(v)
        cases.append((rows.finish(Softmax(axis), [view], x.softmax(axis), has_epilogue=False), None))
    check(cases)


@pytest.mark.parametrize(("dtype", "tensor_cores"), [("float16", True), ("float32", True), ("float32", False)])
def test_no_bank_conflict_and_no_wasted_product(dtype, tensor_cores):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 32, 96))
    attention, product = attending(dtype, q, k, v), DenseCase((), dtype)
    (left, a), (right, b) = product.input(q[0], order=(1, 0)), product.input(k[0].T, order=(1, 0))
    product.finish(MatMul(), [left, right], a @ b, has_epilogue=False)
    templates = {
        attention.kernel: BlockAttention(tensor_cores, 16, 2, 2, 16, 96, 96),
        product.kernel: PanelMatMul(tensor_cores, 16, 16, (2, 2), 32),
    }
    results, counts = run_counted(program_of(templates), inputs_of([attention, product]))
    compare([attention, product], results)
    products = (6 + 3, 3) if dtype == "float32" else (1 + 1, 1)
    assert [each.mmas * 16 * 8 * 16 for each in counts.values()] == [32 * 32 * 96 * n * tensor_cores for n in products]
    assert not any(each.conflicts for each in counts.values())


def test_rows_are_read_once_and_16_bytes_at_a_time():
    cases = [DenseCase((), "float16") for _ in range(2)]
    for axis, case in enumerate(cases):
        view, x = case.input(case.normal(128, 128))
        case.finish(RowNorm(axis, 0, False), [view], x / x.square().mean(axis, keepdim=True).sqrt(), has_epilogue=False)
    results, counts = run_counted(program_of({case.kernel: Rows(16, 8, 128) for case in cases}), inputs_of(cases))
    compare(cases, results)
    for each in counts.values():
        assert each.sectors_read * 32 == each.sectors_written * 32 == 128 * 128 * 2
        assert each.global_loads == each.global_stores == 128 * 128 * 2 // (32 * 16) and not each.conflicts


def large_attention(dtype, heads, tokens, width):
    """With no values."""
    view = View.planar((heads, tokens, width), dtype)
    return LayerKernel(Attention(0.25, COPY, ((heads,),) * 3), (view,) * 3, Applied(), view)


@pytest.mark.parametrize(
    ("target", "dtype", "tensor_cores"),
    [("cuda-sm90", "float32", True), ("cuda-sm89", "float32", False), ("cuda-sm89", "bfloat16", True)],
)
def test_attention_takes_tensor_cores_where_they_pay(target, dtype, tensor_cores):
    assert choose(large_attention(dtype, 48, 1728, 64), load_target(target), "auto").tensor_cores == tensor_cores


@needs_nvcc
@pytest.mark.parametrize("capability", [75, 90])
def test_nvcc_builds_the_defaults_with_no_spills(capability):
    """Capability 7.5 has no asynchronous copies, and none of the tensor cores' instructions that voxc uses."""
    rate = GPU.tensor_multiply_adds_per_cycle * (capability >= 80)
    gpu = replace(GPU, capability=capability, tensor_multiply_adds_per_cycle=rate, shared_bytes=64 << 10)
    kernels = [large_attention("float16", 1, 13824, 512), large_attention("float32", 3000, 343, 16)]
    kernels += [getattr(Case((), "bfloat16"), layer)().kernel for layer in ("matmul", "rows", "grid_sample")]
    with warnings.catch_warnings(action="error", category=SpillWarning):
        assert build_module(program_of(dict.fromkeys(kernels), gpu), gpu)._contents.read("model.so")
