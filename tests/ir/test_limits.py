"""Models and modules past the stated limits, and files that have been truncated or altered."""

import contextlib
import hashlib
import json
import os
import random
import warnings
import zipfile
from importlib import resources

import numpy as np
import pytest
from c_kernels import network, whole_numbers
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from models import Net
from tuning import HOST, convolution_task, layer

import voxc
from voxc.frontend.models import import_model
from voxc.ir.limits import MAX_NODES, check_graph
from voxc.records.file import Record, read_records, this_processor
from voxc.records.lookup import Lookup
from voxc.target import load_target
from voxc_runtime import VoxcError, load

X = whole_numbers(0)


@pytest.fixture
def nothing_is_lowered(monkeypatch):
    monkeypatch.setattr("voxc.lower.steps.lower", lambda *_, **__: pytest.fail("the model was lowered"))


def test_too_many_nodes(nothing_is_lowered):
    net = Net()
    y = net.input((2,))
    for _ in range(MAX_NODES + 1):
        y = net.Relu(y)
    with pytest.raises(VoxcError, match="50,001 nodes.*50,000"):
        voxc.compile(net.model(y))


HUGE = [1, 1, 1 << 13, 1 << 13, 1 << 13]


@pytest.mark.parametrize(
    "grow",
    [
        lambda net, x: net.Relu(net.input((1,), declared=HUGE)),
        lambda net, x: net.Relu(net.input((1,), declared=[1 << 40] * 3)),
        lambda net, x: net.Expand(x, HUGE),
        lambda net, x: net.ReduceMax(net.Resize(x, None, None, HUGE)),
        lambda net, x: net.Conv(x, net.normal(1, 1, 1, 1, 1), pads=[1 << 30] * 6),
        lambda net, x: net.Add(x, net.ConstantOfShape(HUGE)),
        lambda net, x: net.Add(x, net.Expand([1.0], HUGE)),
        lambda net, x: net.Add(x, net.Tile(net.normal(1, 1, 1, 1, 1), HUGE)),
    ],
)
def test_too_many_elements(grow, nothing_is_lowered):
    net = Net()
    with pytest.raises(VoxcError, match="elements, and the limit is 68,719,476,736"):
        voxc.compile(net.model(grow(net, net.input((1, 1, 1, 1, 1)))))


def test_too_many_elements_in_an_operator_file(tmp_path, nothing_is_lowered):
    (tmp_path / "op.toml").write_text(f'operator = "relu"\ninput = {HUGE}')
    with pytest.raises(VoxcError, match="limit"):
        voxc.compile(tmp_path / "op.toml")


def test_weights_past_the_limit_are_not_compiled(monkeypatch, nothing_is_lowered):
    monkeypatch.setattr("voxc_runtime._files.MAX_UNPACKED_BYTES", 1000)
    net = Net()
    with pytest.raises(VoxcError, match="the limit is 1,000"):
        voxc.compile(net.model(net.conv(net.input((1, 4, 4, 4, 4)), 4)))


@pytest.mark.parametrize("member", ["weights.bin", "manifest.json", "manifest.sha256"])
def test_a_module_past_the_limit_is_not_unpacked(member, tmp_path):
    manifest = network()[0]._contents.manifest
    manifest["files"]["weights.bin"]["bytes"] = 17 << 30
    text = json.dumps(manifest).encode()
    with zipfile.ZipFile(tmp_path / "m.voxc", "w") as archive:
        archive.writestr("manifest.json", text)
        archive.writestr("manifest.sha256", hashlib.sha256(text).hexdigest())
        archive.writestr("weights.bin", b"")
        archive.getinfo(member).file_size = 17 << 30
    with pytest.raises(VoxcError, match="bytes unpacked, and the limit is"):
        load(tmp_path / "m.voxc")


seeded = settings(
    max_examples=int(os.environ.get("VOXC_TEST_SEEDS", 300)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def damage(pieces):
    """Edits, each a place (from the end if negative), how many bytes go there, and what comes in their stead."""
    return st.lists(st.tuples(st.integers(-500, 1 << 16), st.sampled_from([0, 1, 4, 1 << 30]), pieces), max_size=3)


def damaged(content, edits):
    for place, length, piece in edits:
        place %= len(content) + 1
        content = content[:place] + piece + content[place + length :]
    return content


@pytest.fixture(scope="module")
def module_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("module") / "m.voxc"
    module, formula = network()
    module.save(path)
    return path.read_bytes(), formula(X)


@seeded
@given(damage(st.sampled_from([0, 1, 4]).flatmap(lambda size: st.binary(min_size=size, max_size=size))))
def test_a_damaged_module_gives_the_clean_result_or_a_message(tmp_path, module_bytes, edits):
    content, expected = module_bytes
    (tmp_path / "m.voxc").write_bytes(damaged(content, edits))
    try:
        result = load(tmp_path / "m.voxc")(X)
    except VoxcError:
        assert damaged(content, edits) != content
    else:
        np.testing.assert_array_equal(result, expected)


OPERATOR = b"""operator = "conv3d"
dtype = "float32"
input = [1, 4, 6, 6, 6]
weight = [6, 2, 3, 3, 3]
bias = [6]
stride = [1, 2, 1]
padding = 1
dilation = 1
groups = 2
channels_last = false
"""
TARGET = resources.files("voxc.targets").joinpath("x86-avx2.toml").read_bytes()
VALUES = '0 -1 1.5 nan inf true "" "x" "\\u0000" [] [[1]] [1,2] ["x"] [0,0,0] {} {a=1} 2020-01-01 9999999999999999999'
VALUES = [*VALUES.split(), "9" * 5000, "[" * 5000]


def read_operator(path):
    check_graph(import_model(path))


READERS = pytest.mark.parametrize(
    ("content", "read"), [(TARGET, load_target), (OPERATOR, read_operator)], ids=["target", "operator"]
)


@READERS
@seeded
@given(edits=damage(st.binary(max_size=2) | st.sampled_from([value.encode() for value in VALUES])))
@example(edits=[])
def test_a_damaged_toml_is_read_or_gives_a_message(tmp_path, content, read, edits):
    (tmp_path / "file.toml").write_bytes(damaged(content, edits))
    try:
        read(tmp_path / "file.toml")
    except VoxcError:
        assert damaged(content, edits) != content


@READERS
def test_any_value_for_any_key_is_read_or_gives_a_message(tmp_path, content, read):
    lines = content.decode().splitlines()
    for number, line in enumerate(lines):
        for value in VALUES if " = " in line else ():
            changed = [*lines[:number], f"{line.partition(' = ')[0]} = {value}", *lines[number + 1 :]]
            (tmp_path / "file.toml").write_text("\n".join(changed))
            with contextlib.suppress(VoxcError):
                read(tmp_path / "file.toml")
                assert value not in ("nan", "inf", "{}", "2020-01-01", "-1"), changed[number]
                assert value != "1.5" or line.startswith("prices."), changed[number]


@pytest.fixture(scope="module")
def tuned():
    """A kernel's space, and a file in which a candidate beats its default."""
    space = convolution_task(layer()[0]).space
    best = next(each for each in space.sample(20, random.Random(0)) if each != space.default)
    lines = [
        Record(
            HOST.name, this_processor(), 2, each.name, each.knobs, space.kernel, seconds, default=each != best
        ).line()
        for each, seconds in [(space.default, 1.0), (best, 0.5)]
    ]
    return space, best, lines


@seeded
@given(edits=damage(st.binary(max_size=2) | st.sampled_from(b'0 7 - . e999 null [] {} "" , \xff'.split())))
@example(edits=[])
def test_damaged_records_are_applied_or_skipped_or_give_a_message(tmp_path, tuned, edits):
    """Damage to one line costs no other line, and a line that is no longer JSON never goes unmentioned."""
    space, best, (default, winner) = tuned
    line = damaged(winner.rstrip(), edits)

    def choice(*lines):
        (tmp_path / "r.jsonl").write_bytes(b"\n".join(lines))
        with warnings.catch_warnings(record=True, action="always") as said:
            records = read_records(tmp_path / "r.jsonl")
            return Lookup(records, shipped=False).find(space.kernel, HOST, "auto", 2), records, said

    chosen, records, said = choice(default.rstrip(), line)
    assert records[0].line() == default
    assert chosen in (None, best) or (chosen.is_legal(space.kernel, HOST) and records[-1].line() != winner)
    assert len(records) > 1 or not line.strip() or "it is skipped" in str(said[0].message)
    assert chosen == best or records[-1].line() != winner
    assert choice(line, default, winner)[1][-1].line() == winner
