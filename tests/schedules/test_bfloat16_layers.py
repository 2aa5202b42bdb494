"""Attention, products, rows and activations on a processor, with bfloat16s among their tensors."""

import dataclasses
import os
import random
import re

import ml_dtypes
import numpy as np
import pytest
import torch
from cases import assert_close_where_finite, runnable
from emulated import require_arm, run_module
from guarded import run_guarded
from layer_cases import Case, DenseCase, seen
from models import assert_close
from test_assembly import assembly, innermost_loops
from test_cuda_layers import attending, compare, inputs_of, program_of
from test_layers import new_net, scores_of
from torch.nn import functional

from benchmarks.graphs import build_module, kernels_of, lower
from voxc.frontend.models import import_onnx
from voxc.ir.graph import Graph, Node, Tensor
from voxc.ir.scalar import Elementwise
from voxc.ir.view import View
from voxc.records.knobs import Space
from voxc.target import load_target

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 1))))
TARGET = runnable("x86-avx512-bf16")
TWIN = dataclasses.replace(TARGET, bfloat16_dot="portable")
ACTIVATIONS = {"silu": functional.silu, "sigmoid": torch.sigmoid, "gelu": functional.gelu}
ACTIVATIONS["gelu_tanh"] = lambda x: functional.gelu(x, approximate="tanh")


@seeds
@pytest.mark.parametrize("layer", ["attention", "matmul", "rows", "grid_sample"])
def test_random_layers(layer, seed):
    """The first keeps its default knobs."""
    rng = random.Random(seed)
    cases = [getattr(Case((layer, seed, number), "bfloat16"), layer)() for number in range(3)]
    target = rng.choice([TARGET, TARGET, TWIN])
    templates = {case.kernel: next(iter(Space(case.kernel, target).sample(1, rng)), None) for case in cases[1:]}
    program = program_of({cases[0].kernel: None} | templates, target)
    for at_start in (False, True):
        compare(cases, run_guarded(program, target, inputs_of(cases), at_start))


@pytest.mark.parametrize("layer", ["attention", "matmul"])
def test_the_products_are_dot_products_without_spills(layer):
    kernel, target = getattr(DenseCase((), "bfloat16"), layer)().kernel, load_target("x86-avx512").in_bfloat16[0]
    kernel = kernel.with_views(lambda view: View.planar((2, 2, 96, 96), "bfloat16"))
    loops = map("\n".join, innermost_loops(assembly(layer, kernel, target)))
    best = max(loops, key=lambda text: text.count("vdpbf16ps"))
    assert best.count("vdpbf16ps") >= 16 and not re.search(r"%zmm\d+, -?\d*\(%rsp\)", best)


@seeds
def test_on_arm(seed):
    require_arm()
    target = load_target("arm64").in_bfloat16[0]
    cases = [getattr(Case(("arm", seed), "bfloat16"), layer)() for layer in ("attention", "matmul")]
    program = program_of({case.kernel: None for case in cases}, target)
    compare(cases, run_module(build_module(program, target), inputs_of(cases), cpu="max"))


@pytest.mark.parametrize("zeroed", ["none", "nan"])
def test_an_odd_key_and_an_odd_term_spread_no_nan(zeroed):
    q, k, v = np.random.default_rng(0).standard_normal((3, 4, 21, 7))
    q[0, 7, 6], k[1, 20, 6], v[2, 9, 3], v[2, 20, 5], v[3, 0, 6] = np.nan, np.inf, np.nan, np.inf, -np.inf
    case = attending("bfloat16", q, k, v, zeroed)
    (result,) = run_guarded(program_of({case.kernel: None}, TARGET), TARGET, case.arrays)
    assert_close_where_finite(seen(result, case.kernel.result).astype(np.float32), case.expected, 2e-2)


def test_the_mean_of_equal_values_is_that_value():
    """The weights are cut short, and their total must lose the same."""
    q, k = np.random.default_rng(0).standard_normal((2, 1, 200, 8))
    case = attending("bfloat16", q, k, np.full((1, 200, 8), 1.984375))
    (result,) = run_guarded(program_of({case.kernel: None}, TARGET), TARGET, case.arrays)
    assert set(result.tolist()) == {1.984375}


def test_the_rows_that_masks_repeat_are_stored_once():
    net = new_net("rows")
    regions = net.random.integers(3, size=(4, 1, 37, 1))
    masks = np.where(regions == regions.swapaxes(2, 3), 0, -100).astype(np.float32)
    x = net.input((4, 2, 37, 4))
    y = net.MatMul(net.Softmax(net.Add(scores_of(net, x, x), masks)), x)
    program = lower(import_onnx(net.model(y)), TARGET, precision="bfloat16")
    assert sum(at.buffer.size for at in program.run[0].reads if at.buffer.data is not None) < masks.nbytes / 4
    x = torch.from_numpy(net.feeds[x])
    for at_start in (False, True):
        (result,) = run_guarded(program, TARGET, [x.numpy()], at_start)
        assert_close(result, (x @ x.mT + torch.from_numpy(masks)).softmax(-1) @ x, 2e-2)


def test_open_sizes_in_pairs():
    net = new_net("open")
    q, k, v = (net.input((2, 2, 8, 6), declared=("N", 2, tokens, 6)) for tokens in "QKK")
    bias = net.input((1, 2, 8, 8), declared=(1, 2, "Q", "K"))
    y = net.MatMul(net.MatMul(net.Softmax(net.Add(scores_of(net, q, k), bias)), v), net.Transpose(v, perm=[0, 1, 3, 2]))

    def shapes(N, Q, K):
        return [(N, 2, Q, 6), (N, 2, K, 6), (N, 2, K, 6), (1, 2, Q, K)]

    graph = import_onnx(net.model(y), typical_shapes=dict(zip(net.feeds, shapes(2, 40, 50))))
    assert sum(bool(kernel.precision) for kernel in kernels_of(graph, TARGET, "bfloat16")) == 2
    program = lower(graph, TARGET, precision="bfloat16")
    for number, sizes in enumerate([(1, 1, 1), (3, 33, 97), (2, 7, 5), (1, 70, 198)]):
        inputs = [net.normal(*shape) for shape in shapes(*sizes)]
        (result,) = run_guarded(program, TARGET, inputs, number % 2 == 0, dict(zip("NQK", sizes)))
        q, k, v, bias = (torch.from_numpy(x).double() for x in inputs)
        assert_close(result, (q @ k.mT + bias).softmax(-1) @ v @ v.mT, 2e-2)


@pytest.mark.parametrize("function", ACTIVATIONS)
def test_a_coarse_activation_errs_little_more_than_its_rounding(function):
    values = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    x, y = (Tensor(values.shape, "bfloat16") for _ in "xy")
    graph = Graph({"x": x}, {"y": y}, [Node(Elementwise.of(function), [x], [y])])
    (result,) = run_guarded(lower(graph, TARGET), TARGET, [values])
    wide = torch.from_numpy(values.astype(np.float32))
    exact = ACTIVATIONS[function](wide.double()).numpy()
    tail = 1.4e-5 * wide.abs().clamp(max=5).nan_to_num().numpy() * (function == "gelu")
    is_close = np.isclose(result.astype(np.float32), exact, rtol=2**-8 + 5e-4, atol=1e-14 + tail, equal_nan=True)
    assert is_close.all(), values[~is_close]
