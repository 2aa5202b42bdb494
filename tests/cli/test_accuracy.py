"""The measure behind `voxc verify`, the demo and the benchmarks."""

from math import inf, nan

import numpy as np
import pytest

from voxc.cli.verification import compare
from voxc_runtime._measuring.accuracy import relative_error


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


@pytest.mark.parametrize(
    ("dtype", "within", "beyond"),
    [("float32", 5e-5, 2e-4), ("float64", 5e-13, 2e-12), ("float16", 1e-3, 4e-3), ("int32", 0, 1e-9)],
)
def test_an_output_is_judged_by_the_limit_of_its_type(dtype, within, beyond, capsys):
    output = np.array([3, -1000], dtype)
    for error, verdict in [(within, "y: ok"), (beyond, "y: MISMATCH")]:
        reference = output + np.array([1000 * error, 0])
        assert compare({"y": output}, {"y": reference}, "float64") == (error == within)
        assert capsys.readouterr().out.startswith(verdict)
