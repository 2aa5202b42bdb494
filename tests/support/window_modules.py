"""A module whose scores depend on each voxel's place in the window, so that a misplaced or flipped window shows."""

import functools
import math

import numpy as np
from c_kernels import constant, copy_module, kernel, module_of, port, step

from voxc_runtime import Module
from voxc_runtime._files import Contents

WINDOW = (6, 5, 7)


def noise(seed, shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@functools.cache
def scorer(window=WINDOW, channels=1, classes=3, batch=1, seed=0, bias=0.0):
    """Each voxel is mixed with the one before it, so that the padding shows too. A bias breaks the tie on zeros."""
    voxels = math.prod(window)
    x, y = port("x", (batch, channels, *window)), port("y", (batch, classes, *window))
    weights = constant(noise(seed, (classes, channels, voxels)))
    body = f"""for (int v = 0; v < {voxels}; v++) {{
        float sum = {bias} * (task % {classes}), *in = x + task / {classes} * {channels * voxels};
        float *by = w + task % {classes} * {channels * voxels};
        for (int c = 0; c < {channels * voxels}; c += {voxels}) sum += by[c + v] * in[c + v] + in[c + v - (v > 0)];
        y[task * {voxels} + v] = sum; }}"""
    code = kernel("float *x, float *w, float *y", (batch * classes, body))
    module = module_of([x], [y], [step(code, [x.buffer, weights], [y.buffer])])
    module._contents.manifest["score_kinds"]["y"] = "logits"  # there is no graph to show it
    return module


@functools.cache
def copier():
    """Its scores are its input, and it has no graph to say what they mean."""
    return copy_module((1, 1, *WINDOW))


def with_recipe(module, recipe):
    contents = module._contents
    files = {name: contents.read(name) for name in contents.manifest["files"]}
    return Module(Contents.in_memory({**contents.manifest, "recipe": recipe.to_json()}, files))
