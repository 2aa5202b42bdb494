"""Records that 80f661a wrote keep their meaning."""

import dataclasses
import inspect
import json
from importlib import resources
from pathlib import Path

import onnx.parser
import pytest

import voxc
from voxc.ir.kernel import Applied
from voxc.ir.scalar import Elementwise, Step
from voxc.records.codec import _FORMS, decode, encode
from voxc.records.file import read_records
from voxc.records.knobs import Space
from voxc.target import load_target

RELEASE = Path(__file__).parents[1] / "releases" / "80f661a"
EVERY_FIELD = RELEASE / "every_field.jsonl"
FILES = [*RELEASE.glob("*.jsonl"), *Path(str(resources.files("voxc.autotune_logs"))).glob("*.jsonl")]

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_file_is_written_back_as_it_was(path):
    assert b"".join(record.line() for record in read_records(path)) == path.read_bytes()


def test_the_knobs_of_every_kind_of_kernel_are_still_choices():
    for record in read_records(EVERY_FIELD):
        assert Space(record.kernel, load_target(record.target)).validated(record).name == record.template


OPERATORS = {
    "conv3d_weight": ([(2, 8, 5, 6, 7), (16, 4, 3, 3, 3), (2, 16, 3, 4, 5)], {"groups": 2}),
    "conv_transpose2d": ([(1, 8, 5, 6), (8, 16, 1, 3), (16,)], {"stride": 2, "dtype": "float16"}),
    "avg_pool1d": ([(2, 3, 9), 3, 2, 1, True], {"dtype": "float64"}),
}


@pytest.mark.parametrize("name", ["network", *OPERATORS])
def test_each_kernel_finds_the_record_that_was_written_for_it(name):
    options = {"target": "x86-avx2", "records": EVERY_FIELD}
    if name in OPERATORS:
        module = voxc.compile_op(name, *OPERATORS[name][0], **OPERATORS[name][1], **options)
    else:
        module = voxc.compile(onnx.parser.parse_model(EVERY_FIELD.with_suffix(".onnxtxt").read_text()), **options)
    (variant,) = module._contents.manifest["variants"]
    untuned = [own["operator"] for own in variant["kernels"] if not own["tuned"]]
    assert variant["kernels"]
    assert set(untuned) <= {"pack weights"}


def test_no_field_of_a_kernel_is_left_out_of_its_record():
    for form in _FORMS.values():
        fields = dataclasses.fields(form.kind) if dataclasses.is_dataclass(form.kind) else ()
        labels = {field.name for field in fields if not field.compare}
        assert list(form.keys) == [name for name in inspect.signature(form.kind).parameters if name not in labels]


def test_an_expression_that_is_no_chain_is_stored_whole():
    kernel = read_records(EVERY_FIELD)[0].kernel
    steps = (Step("literal", (), ("-inf", "float32")), Step("divide", (1, 0)), Step("maximum", (3, 2)))
    kernel = dataclasses.replace(kernel, epilogue=Applied(Elementwise(2, steps), (kernel.result,)))
    assert decode(json.loads(json.dumps(encode(kernel), allow_nan=False))) == kernel


def test_a_kernel_is_strict_json():
    for record in read_records(EVERY_FIELD):
        assert decode(json.loads(json.dumps(encode(record.kernel), allow_nan=False))) == record.kernel
