"""The file of records, and how a compile applies it."""

import codecs
import dataclasses
import json
import math
import random
import re
from importlib import resources
from unittest import mock

import numpy as np
import onnx
import pytest
from command_line import failure, voxc
from models import assert_close, reference
from tuning import HOST, convolution_task, layer

import voxc as api
from benchmarks.graphs import convolution_graph, convolution_module
from voxc.autotune import ship
from voxc.autotune.tasks import extract_tasks
from voxc.ir.kernel import Applied
from voxc.ir.scalar import Elementwise
from voxc.ir.sizes import named
from voxc.records import lookup
from voxc.records.codec import encode
from voxc.records.file import Record, append_records, read_records, this_processor
from voxc.records.lookup import Lookup, log_name, shipped_records, winners
from voxc.schedules.cpu.templates.direct import Direct
from voxc_runtime import VoxcError

MODEL, FEEDS = layer()
SPACE = convolution_task(MODEL).space
KERNEL = SPACE.kernel
FUSED = dataclasses.replace(KERNEL, epilogue=Applied(Elementwise.of("relu")))
DRAWN = [each for each in SPACE.sample(40, random.Random(0)) if each != SPACE.default]
A, B, C = [each for each in DRAWN if type(each) is Direct][:3]
WINOGRAD = next(each for each in DRAWN if each.name == "winograd")


def record(template, seconds=1.0, **changes):
    knobs = {name: encode(value) for name, value in template.knobs.items()}
    plain = Record(HOST.name, this_processor(), 2, template.name, knobs, KERNEL, seconds)
    return dataclasses.replace(plain, **{"default": template == SPACE.default} | changes)


def found(records, kernel=KERNEL, threads=2, algorithm="auto"):
    return Lookup(records, shipped=False).find(kernel, HOST, algorithm, threads)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "records.jsonl"


@pytest.fixture
def logs(tmp_path):
    """In place of autotune_logs/."""
    folder = tmp_path / "logs"
    folder.mkdir()
    lookup._shipped_log.cache_clear()
    with mock.patch.object(lookup, "resources", mock.Mock(files=lambda package: folder)):
        yield folder
    lookup._shipped_log.cache_clear()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "join",
    [
        lambda a, b: codecs.BOM_UTF8 + a + codecs.BOM_UTF8 + b,
        lambda a, b: (a + b).replace(b"\n", b"\r\n"),
        lambda a, b: b"\n  \n" + a + b"\n\t\n" + b.strip(),
        lambda a, b: a.strip() + b,
        lambda a, b: a + json.dumps(json.loads(b) | {"note": 1}, sort_keys=True).encode(),
    ],
)
def test_files_as_they_are_saved_and_merged(file, join):
    lines = [record(A).line(), record(B, 0.5).line()]
    file.write_bytes(join(*lines))
    assert [json.loads(each.line()) for each in read_records(file)] == list(map(json.loads, lines))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (b"<<<<<<< HEAD", "valid JSON"),
        (b"\xff\xfe", "valid JSON"),
        (b"[1]", "not a tuning record"),
        ({"version": 2}, "version 2"),
        ({"seconds": math.nan}, "positive number"),
        ({"seconds": 0}, "positive number"),
        ({"seconds": "0.1"}, "positive number"),
        ({"seconds": None}, "no 'seconds'"),
        ({"threads": 0}, "whole number"),
        ({"knobs": []}, "an object"),
        ({"kernel": {"type": "Future"}}, "does not know"),
        ({"kernel": encode(KERNEL) | {"future": 1}}, "does not know"),
    ],
)
def test_a_bad_line_is_skipped_by_its_number(file, change, message):
    bad = change if isinstance(change, bytes) else json.dumps(json.loads(record(B).line()) | change).encode()
    file.write_bytes(record(A).line() + b"\n" + bad + b"\n" + record(C).line())
    with pytest.warns(UserWarning, match=f"line 3 of .*{message}"):
        assert [each.line() for each in read_records(file)] == [record(A).line(), record(C).line()]


@pytest.mark.parametrize("length", [3, 100])
def test_a_torn_line_is_closed_before_appending(file, length):
    file.write_bytes(record(A).line()[:length])
    with pytest.warns(UserWarning, match="line 1"):
        assert read_records(file) == []
    append_records(file, [record(B)])
    assert file.read_bytes().splitlines(keepends=True)[1:] == [record(B).line()]


@pytest.mark.parametrize("content", [MODEL.SerializeToString(), record(A).line().decode().encode("utf-16")], ids=len)
def test_another_kind_of_file_is_refused_and_kept(file, content):
    file.write_bytes(content)
    for call in (lambda: api.compile(MODEL, records=file), lambda: api.tune(MODEL, file)):
        with pytest.raises(VoxcError, match="holds no tuning records.*UTF-8"):
            call()
    assert file.read_bytes() == content


def test_only_a_clear_gain_displaces_the_default():
    default = record(SPACE.default)
    assert found([default, record(A, 0.95)]) is None
    assert found([default, record(A, 0.8), record(B, 0.7)]) == B
    lucky = [default, record(A, 0.5), record(B, 0.9), record(SPACE.default, gain=1.0), record(A, 0.99, gain=1.01)]
    assert found(lucky) is None
    assert found([*lucky, record(B, 0.9, gain=1.1)]) == B


def test_a_candidate_that_ever_failed_never_wins():
    assert found([record(A, 0.1), record(B, 0.2), record(A, None, error="wrong")]) == B


def test_gains_over_an_earlier_default_do_not_count():
    earlier = [record(C, default=True, gain=1.0), record(A, 0.5, gain=2.0)]
    assert found(earlier) == A
    assert found([*earlier, record(SPACE.default, gain=1.0), record(B, 0.9, gain=1.1)]) == B


def test_the_nearest_machine_and_description_win():
    records = [record(A, threads=1), record(B, 9.0, threads=8), record(C, 0.1, threads=8, processor="other")]
    assert [found(records, threads=count) for count in (1, 2, 4, 64)] == [A, A, B, B]
    assert found(records[2:]) == C
    assert found([record(A, target="other")]) is None
    assert found([record(A)], FUSED) == A
    assert found([record(A, 0.1), record(B, kernel=FUSED)], FUSED) == B
    assert found([record(A)], convolution_task(layer(24)[0]).kernel) is None


def test_winograd_stays_out_of_direct_compiles_and_of_stems():
    records = [record(WINOGRAD, 0.1), record(A, 0.2)]
    assert (found(records), found(records, algorithm="direct")) == (WINOGRAD, A)
    stem = convolution_task(layer(3)[0]).kernel
    with pytest.warns(UserWarning, match="does not suit"):
        assert found([record(WINOGRAD, kernel=stem)], stem) is None


@pytest.mark.parametrize(
    "knobs",
    [
        *({"rows": value} for value in (0, -1, 10**9, 2.0, True, "2", None, [2], {"a": 1})),
        *({"box": value} for value in ([1, 1], [1, 1, 0], [1.0, 1, 6], 4, [[1], 1, 6])),
        {"rows": 14, "vectors": 4},
        {"future": 1},
    ],
    ids=str,
)
def test_edited_knobs_are_skipped(knobs):
    edited = record(A, 0.1, knobs=record(A).knobs | knobs, place="line 7")
    with pytest.warns(UserWarning, match="line 7 has"):
        assert found([edited, record(B)]) == B


@pytest.mark.parametrize("changes", [{"template": "future"}, {"template": "pool"}, {"knobs": {}}])
def test_an_edited_template_is_skipped(changes):
    with pytest.warns(UserWarning, match="skipped"):
        assert found([dataclasses.replace(record(A), **changes)]) is None


def test_compile_applies_records_and_inspect_says_so(file, tmp_path):
    model, module = tmp_path / "m.onnx", tmp_path / "m.voxc"
    onnx.save(MODEL, model)
    append_records(file, [record(SPACE.default), record(A, 0.5)])
    assert not voxc("compile", model, "-o", module, "--records", file).err
    (kernel,) = (each for each in json.loads(voxc("inspect", module, "--json").out)["kernels"] if each["tuned"])
    assert (kernel["template"], kernel["knobs"]) == ("direct", record(A).knobs)
    assert re.search(r"direct +record", voxc("inspect", module).out)
    assert_close(api.compile(MODEL, records=file)(FEEDS["x"]), *reference(MODEL, FEEDS).values())
    voxc("compile", model, "-o", module, "--records", "none")
    assert re.findall("record|default", voxc("inspect", module).out)[-1] == "default"
    assert "which this command reads" in failure("compile", model, "-o", file, "--records", file)
    assert "it is kept" in failure("compile", model, "-o", file)


def test_records_of_another_model_are_pointed_out(file):
    append_records(file, [record(A, target="other")])
    with pytest.warns(UserWarning, match="no record for this model"):
        api.compile(MODEL, records=file)


def test_a_record_that_does_not_compile_gives_way_to_the_default(file):
    append_records(file, [record(B)])
    schedule = Direct.schedule
    with (
        mock.patch.object(Direct, "schedule", lambda self, *rest: 1 / 0 if self == B else schedule(self, *rest)),
        pytest.warns(UserWarning, match="does not compile"),
    ):
        assert not tuned(api.compile(MODEL, records=file))


def tuned(module):
    return [kernel["knobs"] for kernel in module._manifest["kernels"] if kernel["tuned"]]


def test_shipped_records_apply_by_default_on_their_processor(file, logs):
    weight = np.ones(KERNEL.operator.weight_shape, np.float32)
    (task,) = extract_tasks(convolution_graph(KERNEL.operator, weight, None, True), HOST)
    append_records(logs / log_name(this_processor()), [record(A), record(A, kernel=task.kernel)])
    assert tuned(api.compile(MODEL)) == [record(A).knobs]
    assert tuned(convolution_module(KERNEL.operator, weight, channels_last=True)) == [record(A).knobs]
    assert not tuned(api.compile(MODEL, records="none"))
    assert Lookup(processor=this_processor() + "0").find(KERNEL, HOST, "auto", 2) is None
    append_records(file, [record(SPACE.default)])
    assert not tuned(api.compile(MODEL, records=file))


def test_an_open_layer_takes_winograds_tiles_only_from_the_users_records(logs):
    depth, *plane = KERNEL.operator.volume
    opened = dataclasses.replace(
        KERNEL, operator=dataclasses.replace(KERNEL.operator, volume=(named("D", depth), *plane))
    )
    append_records(logs / log_name(this_processor()), [record(WINOGRAD)])
    assert [Lookup().find(kernel, HOST, "auto", 2) for kernel in (KERNEL, opened)] == [WINOGRAD, None]
    assert found([record(WINOGRAD)], opened) == WINOGRAD


def test_boiling_down_keeps_each_verdict(file, logs):
    trials = [record(SPACE.default), record(A, 0.5), record(B, 0.8), record(C, 2.0), record(SPACE.default, gain=1.0)]
    beaten = [*trials, record(A, 0.95, gain=1.05), record(B, 0.8, gain=1.2)]
    unbeaten = [dataclasses.replace(each, kernel=FUSED) for each in (*trials, record(A, gain=0.9))]
    for records in (beaten, unbeaten):
        file.write_bytes(b"".join(each.line() for each in records))
        ship.main([file], logs, trials=2)
    kept = shipped_records(this_processor())
    assert len(kept) == 7
    assert (found(kept), found(kept, FUSED)) == (B, None)


def test_the_shipped_logs_are_small_and_current():
    files = [file for file in resources.files("voxc.autotune_logs").iterdir() if file.name.endswith(".jsonl")]
    assert sum(len(file.read_bytes()) for file in files) < 1_000_000
    for file in files:
        records = read_records(file)
        assert len(records) == len(file.read_bytes().splitlines())
        assert {log_name(each.processor) for each in records} == {file.name}
        for group in ship._grouped(records).values():
            for winner in winners(group):
                # One that beat an older default may be slower than today's, and would hide it.
                assert (space := ship.space_with_default(group[0])), winner.place
                space.validated(winner)
