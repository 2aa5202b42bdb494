"""Every accepted ONNX operator against ONNX Runtime, on seeded random cases.

A round draws one case of each operator. `VOXC_ONNX_ROUNDS=32` gives over 5,000 cases.
"""

import os
import zlib

import pytest
from onnx_comparison import describe, draw, findings, schema
from onnx_generators import GENERATORS
from onnx_open_sizes import open_findings, opened

from voxc.frontend.onnx.accepted import OPERATORS

# The first few are furthest apart. ONNX Runtime has none after 28.
OPSETS = (21, 11, 28, 7, 13, 18, 9, 16, 10, 12, 19, 14, 23, 17, 8, 20, 15, 22, 24, 25, 26, 27)
ROUNDS = int(os.environ.get("VOXC_ONNX_ROUNDS", 3))


def test_every_accepted_operator_has_a_generator():
    assert GENERATORS.keys() == OPERATORS


def drawn(number, operators=GENERATORS):
    for operator in operators:
        opset = next(each for each in (OPSETS[number % len(OPSETS)], 25, 9) if schema(operator, each))
        yield draw(GENERATORS[operator], operator, opset, (number, zlib.crc32(operator.encode()) % 1000))


def check(problems, capfd):
    if found := [describe(*finding) for finding in problems]:
        pytest.fail("\n\n".join(found), pytrace=False)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("number", range(ROUNDS))
def test_against_onnx_runtime(number, capfd):
    check(findings(list(drawn(number))), capfd)


@pytest.mark.parametrize("number", range(0, ROUNDS, 3))
def test_open_sizes_against_onnx_runtime(number, capfd):
    """Those operators whose sizes need the most care are drawn several times."""
    delicate = ("Resize", "Pad", "Slice", "Split", "Reshape", "Expand", "Gather", "MaxPool")
    cases = [*drawn(number), *(case for more in (1, 2, 3) for case in drawn(number + more * len(OPSETS), delicate))]
    taken = [case for count, case in enumerate(cases) if opened(case, count)]
    assert sum(case.other is not case for case in taken) > len(cases) // 4
    check(open_findings(taken), capfd)
