"""Every accepted ONNX operator against ONNX Runtime, on seeded random cases.

A round draws one case of each operator. `VOXC_ONNX_ROUNDS=32` gives over 5,000 cases.
"""

import os
import zlib

import pytest
from onnx_comparison import describe, draw, findings, schema
from onnx_generators import GENERATORS

from voxc.frontend.onnx.importer import OPERATORS

# The first few are furthest apart. ONNX Runtime has none after 28.
OPSETS = (21, 11, 28, 7, 13, 18, 9, 16, 10, 12, 19, 14, 23, 17, 8, 20, 15, 22, 24, 25, 26, 27)
ROUNDS = int(os.environ.get("VOXC_ONNX_ROUNDS", 3))


def test_every_accepted_operator_has_a_generator():
    assert GENERATORS.keys() == OPERATORS


@pytest.mark.parametrize("number", range(ROUNDS))
def test_against_onnx_runtime(number, capfd):
    cases = []
    for operator, generator in GENERATORS.items():
        opset = next(each for each in (OPSETS[number % len(OPSETS)], 25, 9) if schema(operator, each))
        cases.append(draw(generator, operator, opset, (number, zlib.crc32(operator.encode()) % 1000)))
    if found := [describe(*finding) for finding in findings(cases)]:
        pytest.fail("\n\n".join(found), pytrace=False)
    assert capfd.readouterr() == ("", "")
