"""Normalisation's training kernels, between protected pages and against PyTorch in float64."""

import dataclasses
import os
import random

import numpy as np
import pytest
import torch
from guarded import run_guarded
from torch.nn import functional

from benchmarks.graphs import lower
from voxc.ir.operators import Norm, NormGradients
from voxc.ir.view import View
from voxc.target import load_target
from voxc.torch._normalization import norm_graph

LIMITS = {"float32": 2e-5, "float64": 1e-12}


def run(operator, view, target, inputs, at_start=False):
    return run_guarded(lower(norm_graph(operator, view), target), target, inputs, at_start)


def check(norm, view, wanted, target, mean, seed=0):
    rng, (_, channels, _), dtype = np.random.default_rng(seed), view.shape, view.dtype
    x, dy = (rng.normal(centre, 1, view.shape).astype(dtype) for centre in (mean, 0))
    weight, bias, *running = (rng.uniform(0.5, 2, channels).astype(dtype) for _ in range(4))
    y, *statistics = run(norm, view, target, [x, weight, bias, *running * norm.running], seed % 2)
    gradients = run(NormGradients(norm, wanted), view, target, [x, dy, *statistics, weight, bias], seed % 2)

    # Taking the mean away is exact, and spares the reference its own cancellation.
    inputs = [x.astype(np.float64) - mean, weight, bias]
    inputs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in inputs]
    if not norm.over_batch:
        exact = torch.group_norm(inputs[0], norm.groups, *inputs[1:], norm.epsilon)
    else:
        moments = [torch.tensor(array).double() for array in running]
        moments = (moments[0] - mean, moments[1]) if norm.running else (None, None)
        exact = functional.batch_norm(inputs[0], *moments, *inputs[1:], not norm.running, eps=norm.epsilon)
    if norm.slope is not None:
        assert (exact < 0).any()
        exact = functional.leaky_relu(exact, norm.slope)
    references = torch.autograd.grad(exact, [t for t, is_wanted in zip(inputs, wanted) if is_wanted], torch.tensor(dy))
    for found, reference in zip([y, *gradients], [exact.detach(), *references], strict=True):
        assert np.abs(found - reference.numpy()).max() <= LIMITS[dtype] * reference.abs().max()


@pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 6))))
def test_random_settings(seed):
    pick = random.Random(seed).choice
    per_sample, members, groups = pick([True, False]), pick([1, 2, 5]), pick([1, 3, 7, 16])
    shape = (pick([1, 2, 3]), groups * members, pick([5, 16, 33, 64, 531, 1100]))
    view = (View.planar, View.channels_last)[seed // 2 % 2](shape, pick(list(LIMITS)))
    norm = Norm(
        pick([1e-5, 0.1]), groups if per_sample else None, not per_sample, not per_sample and pick([True, False])
    )
    wanted = pick([(True, True, True), (True, False, False), (False, True, False), (False, False, True)])
    target = dataclasses.replace(load_target(pick(["host", "x86-avx2"])), l2_bytes=1024)  # gives several blocks
    check(norm, view, wanted, target, pick([0, 100]), seed)


@pytest.mark.parametrize("layout", [View.planar, View.channels_last])
@pytest.mark.parametrize("norm", [Norm(1e-5, 3, slope=0.2), Norm(1e-5, None, True, True, slope=0.0)])
def test_a_relu_inside_the_norm(norm, layout):
    check(norm, layout((2, 21, 75), "float32"), (True, True, True), load_target("host"), 0)


@pytest.mark.parametrize("layout", [View.planar, View.channels_last])
def test_steps_past_the_last_block_read_nothing(layout):
    view = layout((1, 17, 1041), "float32")
    check(Norm(1e-5, 17), view, (True, True, True), dataclasses.replace(load_target("host"), l2_bytes=1024), 0)


def test_a_large_mean_over_many_voxels():
    view = View.planar((1, 1, 128**3), "float32")
    check(Norm(1e-5, 1), view, (True, True, True), load_target("host"), 10_000)


def test_a_nan_spoils_only_its_own_set():
    view, unit = View.channels_last((2, 6, 9), "float32"), np.ones(6, np.float32)
    x, spoilt = np.ones((2, 6, 9), np.float32), np.zeros((2, 6, 9), np.float32)
    x[1, 2, 4] = spoilt[1, 2:4] = np.nan
    np.testing.assert_array_equal(run(Norm(1e-5, 3), view, load_target("host"), [x, unit, 0 * unit])[0], spoilt)
