"""The table of generators, and what several of them need."""

import numpy as np
from onnx import helper
from onnx_comparison import with_arrays

GENERATORS = {}


def draws(operators):
    def register(generator):
        GENERATORS.update(dict.fromkeys(operators.split(), generator))
        return generator

    return register


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def by_order(d, nan):
    """For an operator that only chooses among its values. ONNX Runtime sees large numbers for NaN and infinities."""

    def hidden(x):
        return np.nan_to_num(x, nan=nan, posinf=1000, neginf=-1000) if x.dtype.kind == "f" else x

    def shown(y):
        return np.select([y == nan, y == 1000, y == -1000], [np.nan, np.inf, -np.inf], y) if y.dtype.kind == "f" else y

    d.oracle = lambda run, model, feeds: list(map(shown, run(*with_arrays(model, feeds, hidden))))


def interpolates(d, spoiled=False):
    """ONNX Runtime multiplies by weights of 0, and so makes a NaN of a neighbour that has no part in the result.

    `spoiled` marks where PyTorch does so.
    """

    def oracle(run, model, feeds):
        def with_odd_values_as(number):
            def replaced(x):
                return np.where(np.isfinite(x), x, number * (1 + np.random.default_rng(0).random(x.shape))).astype(
                    x.dtype
                )

            return run(*with_arrays(model, feeds, replaced))[0]

        (exact,), without, large = run(model, feeds), with_odd_values_as(0), with_odd_values_as(1e4)
        has_no_part = np.abs(large - without) < 0.05
        d.also_right = lambda y: (
            ~np.isfinite(exact) & (~np.isfinite(y) | has_no_part & np.isclose(y, without, 2e-3, 2e-3))
            | spoiled & np.isnan(y)
        )
        return [exact]

    d.oracle = oracle


def extremes(d, values):
    """With the ends of an integer type's range."""
    if values.dtype.kind not in "iu" or not d.special:
        return values
    ends = np.array([np.iinfo(values.dtype).min, np.iinfo(values.dtype).max], values.dtype)
    return np.where(d.random.random(values.shape) < 0.3, d.random.choice(ends, values.shape), values)
