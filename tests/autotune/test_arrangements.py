"""Layout and fusion, tried on a whole model."""

import dataclasses
import json

import numpy as np
import pytest
from models import Net
from tuning import HOST, NEVER, BuildersHere, records_in

import voxc
from voxc.autotune import builders, session
from voxc.autotune.arrangements import distinct_arrangements, try_arrangements
from voxc.autotune.runner import LocalRunner
from voxc.autotune.ship import boil_down
from voxc.frontend.models import import_model
from voxc.graph.passes import simplified
from voxc.ir.arrangement import Arrangement
from voxc.options import Options
from voxc.pipeline import compile_graph
from voxc.records.lookup import Lookup


@pytest.fixture(scope="module")
def network():
    net = Net()
    x = net.conv(net.input((1, 16, 2, 3, 17)), 16, 1)
    x = net.conv(net.Relu(net.InstanceNormalization(x, net.normal(16), net.normal(16))), 16, 1)
    return net.model(x), net.feeds


@pytest.fixture(scope="module")
def tried(network, tmp_path_factory):
    file = tmp_path_factory.mktemp("arranged") / "records.jsonl"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builders, "Builders", BuildersHere)
        patch.setattr(session, "_ARRANGING_TRIALS", 0)
        voxc.tune(network[0], file, trials=0, threads=1)
    return [record for record in records_in(file) if record.template == "arrangement"]


def won_by(tried, file, **knobs):
    winner = dataclasses.replace(tried[1], knobs=tried[0].knobs | knobs, gain=1.5)
    file.write_bytes(tried[0].line() + winner.line())
    return file


def test_each_choice_that_changes_a_kernel_is_checked_and_timed(tried):
    changes = [{name: own for name, own in each.knobs.items() if own != tried[0].knobs[name]} for each in tried]
    assert changes == [{}, {"planar": 16}, {"prologues": "none"}, {"statistics": False}]
    assert [(each.default, each.error, each.gain > 0) for each in tried] == [(True, None, True)] + [
        (False, None, True)
    ] * 3
    assert boil_down(tried, 6) == []


def test_a_resumed_run_does_not_try_them_again(network, tried, tmp_path):
    file = tmp_path / "records.jsonl"
    assert try_arrangements(import_model(network[0]), HOST, LocalRunner(tmp_path), 1, file, tried, NEVER) == []
    assert not file.exists()


@pytest.mark.parametrize(
    ("knobs", "sign"),
    [({"planar": 16}, "copy"), ({"prologues": "none"}, "relu + conv"), ({"statistics": False}, "+ statistics")],
)
def test_a_compile_takes_the_winner(network, tried, tmp_path, knobs, sign):
    model, feeds = network
    modules = voxc.compile(model), voxc.compile(model, records=won_by(tried, tmp_path / "r.jsonl", **knobs))
    assert [sign in json.dumps([own["operator"] for own in m._manifest["kernels"]]) for m in modules] == [True, False]
    usual, arranged = (module(*feeds.values()) for module in modules)
    np.testing.assert_allclose(arranged, usual, atol=2e-5 * np.abs(usual).max())


@pytest.mark.parametrize("knobs", [{"planar": 16.0}, {"prologues": ["all"]}, {"tiles": 2}])
def test_an_unknown_arrangement_warns(network, tried, tmp_path, knobs):
    lookup = Lookup(records_in(won_by(tried, tmp_path / "r.jsonl", **knobs)))
    with pytest.warns(UserWarning, match="line 2 .* has an arrangement that this voxc lacks"):
        assert lookup.arrangement(simplified(import_model(network[0]), Options()), HOST, 1) == Arrangement()


def test_a_costly_prologue_is_a_choice_and_gives_the_same_result():
    net = Net()
    model = net.model(net.conv(net.Tanh(net.input((1, 2, 3, 4, 9))), 2))
    graph = simplified(import_model(model), Options())
    assert distinct_arrangements(graph, HOST) == [Arrangement(), Arrangement(prologues="all")]
    usual, fused = (
        compile_graph(import_model(model), Options(arrangement=own)) for own in distinct_arrangements(graph, HOST)
    )
    assert [len(module._manifest["kernels"]) for module in (usual, fused)] == [2, 1]
    np.testing.assert_allclose(fused(*net.feeds.values()), usual(*net.feeds.values()), atol=1e-5)
