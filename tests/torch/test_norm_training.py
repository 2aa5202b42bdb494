"""Normalisation's training kernels, between protected pages and against PyTorch in float64."""

import dataclasses
import os
import random

import numpy as np
import pytest
import torch
from guarded import run_guarded
from torch.nn import functional

from voxc.ir.norm_operators import Normalization, NormalizationGradients
from voxc.ir.view import View
from voxc.target import load_target
from voxc.torch._normalization import program_of

LIMITS = {"float32": 2e-5, "float64": 1e-12}


def check(norm, wanted, target, mean, seed=0):
    rng, (_, channels, _), dtype = np.random.default_rng(seed), norm.view.shape, norm.view.dtype
    x, dy = (rng.normal(centre, 1, norm.view.shape).astype(dtype) for centre in (mean, 0))
    weight, bias, *running = (rng.uniform(0.5, 2, channels).astype(dtype) for _ in range(4))
    given = [weight] * norm.weighted + [bias] * norm.biased + running * norm.running
    y, *statistics = run_guarded(program_of(norm, target), target, [x, *given], seed % 2)
    backward = program_of(NormalizationGradients(norm, wanted), target)
    gradients = run_guarded(backward, target, [x, dy, *statistics, *[weight] * norm.weighted], seed % 2)

    # Taking the mean away is exact, and spares the reference its own cancellation.
    inputs = [x.astype(np.float64) - mean, weight**norm.weighted, bias * norm.biased]
    inputs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in inputs]
    if norm.per_sample:
        exact = torch.group_norm(inputs[0], norm.groups, *inputs[1:], norm.epsilon)
    else:
        moments = [torch.tensor(array).double() for array in running]
        moments = (moments[0] - mean, moments[1]) if norm.running else (None, None)
        exact = functional.batch_norm(inputs[0], *moments, *inputs[1:], not norm.running, eps=norm.epsilon)
    references = torch.autograd.grad(exact, [t for t, is_wanted in zip(inputs, wanted) if is_wanted], torch.tensor(dy))
    for found, reference in zip([y, *gradients], [exact.detach(), *references], strict=True):
        assert np.abs(found - reference.numpy()).max() <= LIMITS[dtype] * reference.abs().max()


@pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 6))))
def test_random_settings(seed):
    pick = random.Random(seed).choice
    per_sample, members, groups = pick([True, False]), pick([1, 2, 5]), pick([1, 3, 7, 16])
    shape = (pick([1, 2, 3]), groups * members, pick([5, 16, 33, 64, 531, 1100]))
    view = (View.planar, View.channels_last)[seed // 2 % 2](shape, pick(list(LIMITS)))
    flags = pick([True, False]), pick([True, False]), not per_sample and pick([True, False])
    norm = Normalization(view, groups if per_sample else shape[1], per_sample, pick([1e-5, 0.1]), *flags)
    wanted = pick([(True, True, True), (True, False, False), (False, True, False), (False, False, True)])
    target = dataclasses.replace(load_target(pick(["host", "x86-avx2"])), l2_bytes=1024)  # gives several blocks
    check(norm, wanted, target, pick([0, 100]), seed)


@pytest.mark.parametrize("layout", [View.planar, View.channels_last])
def test_steps_past_the_last_block_read_nothing(layout):
    norm = Normalization(layout((1, 17, 1041), "float32"), 17, True, 1e-5, True, True, False)
    check(norm, (True, True, True), dataclasses.replace(load_target("host"), l2_bytes=1024), 0)


def test_a_large_mean_over_many_voxels():
    norm = Normalization(View.planar((1, 1, 128**3), "float32"), 1, True, 1e-5, True, True, False)
    check(norm, (True, True, True), load_target("host"), 10_000)


def test_a_nan_spoils_only_its_own_set():
    norm, target = (
        Normalization(View.channels_last((2, 6, 9), "float32"), 3, True, 1e-5, *[False] * 3),
        load_target("host"),
    )
    x, spoilt = np.ones((2, 6, 9), np.float32), np.zeros((2, 6, 9), np.float32)
    x[1, 2, 4] = spoilt[1, 2:4] = np.nan
    np.testing.assert_array_equal(run_guarded(program_of(norm, target), target, [x])[0], spoilt)
