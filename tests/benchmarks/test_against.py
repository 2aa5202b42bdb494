import json
import math
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks import against, checkouts, drawn_layers, limit, measure, report
from benchmarks.against import OTHER, THIS, Comparison
from benchmarks.checkouts import Checkout
from benchmarks.commands import app
from benchmarks.graphs import convolution_module
from benchmarks.layer_file import Layer, operator_of
from benchmarks.measure import Settings, Timing
from voxc.cli.peaks import Peaks
from voxc_runtime import VoxcError

ROOT, PYTHON = Path(__file__).parents[2], Path(sys.executable)
TINY = Layer("tiny", "mine", operator_of({"channels": [3, 4], "size": [4, 5, 6], "kernel": 1}))


def test_a_seed_draws_forty_different_layers_of_one_mix():
    draws = [drawn_layers.draw_layers(seed) for seed in range(100)]
    assert draws[7] == drawn_layers.draw_layers(7)
    assert len({layer.operator for layer in draws[0]} & {layer.operator for layer in draws[1]}) < 8
    for layers in draws:
        assert Counter(layer.group for layer in layers) == {"dense": 18, "other": 22}
        assert len({layer.name for layer in layers}) == len({layer.shape for layer in layers}) == 40
        for layer in layers:
            operator = layer.operator
            assert operator.flops <= drawn_layers.MOST_FLOPS
            assert max(map(math.prod, (operator.input_shape, operator.output_shape))) <= drawn_layers.MOST_ELEMENTS
            assert layer.group == "other" or (operator.groups, operator.stride, operator.kernel[2]) == (1, (1, 1, 1), 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("layers --seed 1 --file mine.toml", "one of the two"),
        ("gradients unet_32 --seed 1", "seed 1 has no layer or group 'unet_32'"),
        ("against . --seed 1", "for layers and gradients"),
        ("against . --rounds 0", "--keep"),
        ("against nowhere", "not a checkout"),
    ],
)
def test_wrong_usage_is_explained(arguments, words, monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    assert words in str(CliRunner().invoke(app, arguments.split(), standalone_mode=False).exception)


def test_kept_modules_are_checked_and_timed_until_the_source_changes(tmp_path, monkeypatch):
    def cases(sides):
        return against.compile_layers([TINY], [None, "weight"], ["channels-last"], sides, "auto")

    cases({THIS: Checkout(ROOT, PYTHON, tmp_path / THIS, compile_times=False)})
    shutil.copytree(tmp_path / THIS, tmp_path / OTHER)
    monkeypatch.setattr(measure, "TURN", 0)
    monkeypatch.setattr(checkouts, "as_a_user", lambda *_, **__: 1 / 0)
    sides = {side: Checkout(ROOT, PYTHON, tmp_path / side, compile_times=False) for side in (OTHER, THIS)}
    for case in cases(sides):
        result = against.compare(case, sides, Settings(threads=1, rounds=2))
        assert [(own.library, own.error, len(own.ms_by_round)) for own in result.timings] == [
            (OTHER, 0, 2),
            (THIS, 0, 2),
        ]

    layer = cases(sides)[0]
    wrong = convolution_module(TINY.operator, np.ones(TINY.operator.weight_shape, np.float32), channels_last=True)
    wrong.save(sides[THIS].module_file(layer.modules["channels-last"]))
    with pytest.raises(VoxcError, match="differs from .* nothing was timed"):
        against.compare(layer, sides, Settings(threads=1))

    with pytest.raises(ZeroDivisionError):  # they were kept without their compile times
        cases({THIS: Checkout(ROOT, PYTHON, tmp_path / THIS, compile_times=True)})
    monkeypatch.setattr(checkouts, "_SOURCES", checkouts._SOURCES[1:])
    with pytest.raises(ZeroDivisionError):
        cases({THIS: Checkout(ROOT, PYTHON, tmp_path / THIS, compile_times=False)})


def test_a_model_is_compiled_from_an_empty_cache_and_then_from_the_same_one(tmp_path, monkeypatch):
    found = []

    def compile_(command, folder, **variables):
        if "compile" in command:
            found.append([path.name for path in Path(variables["VOXC_CACHE_DIR"]).iterdir()])
            Path(variables["VOXC_CACHE_DIR"], "kernel").touch()
        return str(ROOT / "compiler/__init__.py")

    monkeypatch.setattr(checkouts, "as_a_user", compile_)
    checkout = Checkout(ROOT, PYTHON, tmp_path, compile_times=True)
    checkout.compile_model("net", {"algorithm": "auto"}, tmp_path / "net.onnx")
    assert found == [[], ["kernel"]] and len(checkout.compile_seconds("net")) == 2


def test_a_layer_is_described_in_the_fields_that_every_checkout_has():
    released = {"batch", "channels", "filters", "groups", "volume", "kernel", "stride", "dilation", "before", "after"}
    for layer in drawn_layers.draw_layers(1):
        fields = against.stated_fields(layer.operator)
        assert fields.keys() <= released
        assert type(layer.operator)(**fields) == layer.operator


def test_a_python_that_imports_another_checkout_is_refused(tmp_path):
    (tmp_path / "compiler").mkdir()
    (tmp_path / "compiler/__init__.py").touch()
    with pytest.raises(VoxcError, match="imports voxc from"):
        Checkout(tmp_path, PYTHON, tmp_path, compile_times=False).compile_layers({"tiny": {}})


def test_the_ratio_is_between_each_checkouts_better_layout():
    def result(name, *times):
        timings = [Timing(side, "", 0, ms, [ms]) for side, ms in zip((OTHER, THIS) * 2, times)]
        return Comparison(name, "dense", "", timings, {OTHER: [9, 2], THIS: [7, 1]})

    arguments = [result("a", 9, 2, 4, 3), result("b", 8, 5, 9, 1)], {OTHER: "before", THIS: "."}, Settings(threads=1)
    assert json.loads(report.two_checkouts(*arguments, True))["geometric_means"] == {"dense": pytest.approx(4)}
    row = next(line for line in report.two_checkouts(*arguments, False).splitlines() if line.startswith("| a"))
    assert [cell.strip() for cell in row.split("|")[2:-1]] == ["4", "2", "2.00x", "0.0e+00", "9.0 / 7.0", "2.0 / 1.0"]


def test_a_layers_limit_is_the_longer_of_its_arithmetic_and_its_traffic():
    operator = TINY.operator
    module = convolution_module(operator, np.ones(operator.weight_shape, np.float32), channels_last=True)
    slow, fast = 1e-6, 1e6
    assert limit.least_ms(module, operator.flops, Peaks(slow, [1], *[[fast]] * 3)) == pytest.approx(operator.flops)
    assert 7 * 120 * 4 < limit.least_ms(module, operator.flops, Peaks(fast, [1], *[[slow]] * 3)) < 8 * 120 * 4
