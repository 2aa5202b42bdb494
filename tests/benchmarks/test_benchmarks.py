import contextlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import voxc
from benchmarks import chart, float64, layers, measure, models, networks, report
from benchmarks.layer_file import REFERENCE_LAYERS, read_layers
from benchmarks.measure import ONNX_RUNTIME, OPENVINO, PEERS, PYTORCH, VOXC, Result, Settings, Side, Timing
from benchmarks.models import benchmark_model
from voxc.cli.demo_network import small_unet, synthetic_volume
from voxc_runtime import VoxcError


@pytest.fixture
def tiny_layers(tmp_path):
    path = tmp_path / "layers.toml"
    path.write_text("[mine]\ntiny = { channels = [3, 4], size = [4, 5, 6], stride = [1, 2, 1] }", encoding="utf-8-sig")
    return path


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(measure, "PAUSE", 0)
    monkeypatch.setattr(measure, "TURN", 0)


def test_a_layer_is_checked_and_timed_on_every_side(tiny_layers):
    command = [sys.executable, "-m", "benchmarks", "layers", "--file", tiny_layers, "--rounds", "1", "--json"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (result,) = json.loads(done.stdout)["results"]
    assert {timing["library"] for timing in result["timings"]} == {VOXC, *PEERS}
    assert all(0 < timing["error"] < 2e-5 for timing in result["timings"])


def test_a_model_gets_its_labels_and_memory_measured(tmp_path, no_waiting):
    onnx.save(small_unet(synthetic_volume(4))[0], tmp_path / "unet.onnx")
    result = benchmark_model(tmp_path / "unet.onnx", (), (), Settings(threads=1, rounds=1))
    assert result.facts["label_agreement"] == 1
    assert 10e6 < result.facts["peak_bytes"] < 200e6  # this process, with PyTorch, is larger


def test_a_wrong_result_is_never_timed(tiny_layers, monkeypatch):
    build = layers.convolution_module
    monkeypatch.setattr(layers, "convolution_module", lambda op, w, b, **rest: build(op, w * 1.0002, b, **rest))
    monkeypatch.setattr(layers, "time_in_turns", lambda *_: pytest.fail("it was timed"))
    with pytest.raises(VoxcError, match=r"voxc .* over the limit"):
        layers.benchmark_layer(read_layers(tiny_layers)[0], Settings(threads=1, peers=(PYTORCH,)))


@pytest.mark.parametrize(("library", "value"), [(VOXC, np.nan), (OPENVINO, 1.004)])
def test_a_nan_or_a_peer_in_bfloat16_fails_the_check(library, value):
    with pytest.raises(VoxcError, match=library):
        measure.check("case", [Side(library, "planar", lambda: [np.array([value])])], [np.ones(1)], 2e-5)


def test_a_network_gets_a_table_for_each_precision(no_waiting, monkeypatch):
    def compile_here(model, module_file, settings, more):
        voxc.compile(model, precision=more[1]).save(module_file)
        return 1.0

    monkeypatch.setattr(models, "compile_seconds", compile_here)
    monkeypatch.setitem(networks.NETWORKS, "tiny", (lambda: torch.nn.Conv3d(16, 16, 1), (1, 16, 4, 4, 4)))
    settings = Settings(threads=1, rounds=1, peers=(ONNX_RUNTIME, OPENVINO))
    wide, narrow = results = models.benchmark_network("tiny", settings, ["bfloat16", "float32"])
    assert wide.best(ONNX_RUNTIME) is narrow.best(ONNX_RUNTIME) and not narrow.best(PYTORCH)
    assert wide.best(OPENVINO).error < 1e-6 and 1e-3 < narrow.facts["pytorch_error"] < 1e-2
    assert narrow.facts["gain"] == wide.best(VOXC).ms / narrow.best(VOXC).ms
    page = "## Networks\n" + report.comparison(results, settings, False) + "\n## Layers\n"
    assert chart.network_ratios(page) == {each.precision: {"tiny": round(each.ratio, 2)} for each in results}


@pytest.mark.parametrize(
    ("errors", "wrong"), [((0.029, 0.01, 0.02), None), ((0.031, 0.02, 0.01), VOXC), ((0.01, 0.01, 0.5), OPENVINO)]
)
def test_in_bfloat16_the_limit_follows_the_larger_error_of_the_peers(errors, wrong):
    libraries = (VOXC, PYTORCH, OPENVINO)
    sides = [Side(each, "", lambda y=1 + error: [np.array([y])]) for each, error in zip(libraries, errors)]
    with pytest.raises(VoxcError, match=wrong) if wrong else contextlib.nullcontext():
        assert measure.check_bfloat16("case", sides, [np.ones(1)]) == pytest.approx(errors)


def test_the_ratio_is_to_the_fastest_variant_of_the_fastest_peer():
    def result(name, *times):
        libraries = (PYTORCH, OPENVINO, OPENVINO, VOXC, VOXC)
        return Result(
            name, "dense", "float64", [Timing(each, "", 1e-6, ms, [ms]) for each, ms in zip(libraries, times)]
        )

    text = report.comparison([result("a", 9, 8, 4, 3, 2), result("b", 8, 9, 9, 1, 5)], Settings(threads=1), False)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]
    assert rows[2:] == [["a", "9", "4", "2", "2.00x", "1.0e-06"], ["b", "8", "9", "1", "8.00x", "1.0e-06"]]
    assert "dense: geometric mean 4.00x over 2, lowest 2.00x" in text


def test_the_reference_in_slabs_is_the_whole_one(monkeypatch):
    monkeypatch.setattr(float64, "_COLUMN_BYTES", 40_000)
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv3d(1, 1, 3, (2, 1, 1), (3, 1, 0), 2), networks.UNet((2, 4)))
    x = torch.randn(1, 1, 14, 8, 10)
    sliced = float64.reference(network, x)
    np.testing.assert_allclose(sliced, network.double()(x.double()).detach(), rtol=0, atol=1e-12)


def test_layers_are_chosen_by_name_or_group(tiny_layers):
    assert len(read_layers(REFERENCE_LAYERS, ["dense", "gan_up"])) == 9
    assert read_layers(REFERENCE_LAYERS, ["gan_up"])[0].operator.output_shape == (1, 32, 32, 32, 32)
    with pytest.raises(VoxcError, match="no layer or group 'dense'"):
        read_layers(tiny_layers, ["dense"])
    tiny_layers.write_text("[mine]\ntiny = { channels = [3, 4], size = 8, strides = 2 }")
    with pytest.raises(VoxcError, match="'strides' is unknown"):
        read_layers(tiny_layers)
