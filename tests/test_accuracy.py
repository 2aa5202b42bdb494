"""The measure behind `voxc verify`, the demo and the benchmarks."""

from math import inf, nan

import numpy as np
import pytest

from voxc.cli.accuracy import network_limit, relative_error


@pytest.mark.parametrize(
    ("result", "reference", "error"),
    [
        ([1.0, -3.0], [2.0, -4.0], 0.25),
        ([nan, inf, 1.0], [nan, inf, 2.0], 0.5),
        ([nan, 1.0], [1.0, 1.0], inf),
        ([1.0, 1.0], [nan, 1.0], inf),
        ([inf], [-inf], inf),
        ([0.0], [0.0], 0),
        ([1e-30], [0.0], inf),
        ([1.0, 1.0], [1.0], inf),
        ([], [], 0),
        (3.0, 2.0, 0.5),
        ([True, True], [True, False], 1),
        (np.uint8([1]), np.uint8([2]), 0.5),
        ([2**60 + 1], [2**60], 2.0**-60),
    ],
)
def test_relative_error(result, reference, error):
    assert relative_error(np.array(result), np.array(reference)) == error


def test_every_element_of_a_large_array_counts_in_any_layout():
    reference = np.random.default_rng(0).integers(-8, 9, (50, 60, 70)).astype(np.float64)
    result = np.asfortranarray(reference, np.float32)
    assert relative_error(result, reference) == 0
    result[-1, -1, -1] += 1
    assert relative_error(result, reference) == 1 / 8


def test_limits():
    assert [network_limit(dtype) for dtype in ("float32", "float64", "float16", "int32")] == [1e-4, 1e-12, 2e-3, 0]
