"""Seeded random calls of `voxc.ops`, each with what PyTorch gives in float64."""

import math
import os

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

from voxc import ops

SEEDS = int(os.environ.get("VOXC_TEST_SEEDS", "1"))
LIMITS = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-12, "int32": 0}
DTYPES = list(LIMITS)


def channels_last(array, axis=1):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, axis, -1)), -1, axis)


def exact(array):
    return None if array is None else torch.from_numpy(np.array(array, np.float64))


def assert_matches(actual, expected, dtype="float32"):
    expected = expected.detach().numpy() if torch.is_tensor(expected) else expected
    expected = np.trunc(expected) if dtype == "int32" else expected
    assert (actual.shape, actual.dtype.name) == (expected.shape, dtype)
    finite, actual = np.isfinite(expected), actual.astype(np.float64)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    error = np.abs(actual[finite] - expected[finite]).max(initial=0)
    assert error <= LIMITS[dtype] * np.abs(expected[finite]).max(initial=0), f"the error is {error:.2e}"


class Case:
    """The rank, layout and batch axis follow from the seed."""

    def __init__(self, seed, dtype="float32"):
        self.random, self.dtype = np.random.default_rng([seed, DTYPES.index(dtype)]), dtype
        self.rank, self.is_last = self.pick([1, 2, 3, 3]), self.pick([False, True])
        self.batch = self.pick([(1,), (2,), (3,), ()])

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def each_axis(self, options):
        return tuple(self.pick(options) for _ in range(self.rank))

    def operator(self, pattern, source=ops):
        return getattr(source, pattern.format(self.rank))

    def values(self, *shape):
        if self.dtype == "int32":
            return self.random.integers(-1000, 1000, shape, np.int32)
        return self.random.standard_normal(shape).astype(getattr(ml_dtypes, self.dtype, self.dtype))

    def volume(self, *shape):
        values = self.values(*shape)
        return channels_last(values, len(self.batch)) if self.is_last else values

    def input(self, channels, least):
        return self.volume(*self.batch, channels, *(size + int(self.random.integers(0, 11)) for size in least))

    def check(self, actual, expected):
        assert_matches(actual, expected, self.dtype)

    def check_layout(self, result, source):
        axis = len(self.batch)
        if source.shape[axis] > 1 and math.prod(source.shape[axis + 1 :]) > 1:
            assert (np.moveaxis(result, axis, -1) if self.is_last else result).flags.c_contiguous


def padded(x, pairs, value=0.0):
    return functional.pad(x, [size for pair in pairs[::-1] for size in pair], value=value)
