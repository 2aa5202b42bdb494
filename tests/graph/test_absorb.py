"""Convolutions that read a padded or an enlarged tensor from the original."""

import os

import numpy as np
import pytest
from cases import TARGETS, runnable
from fused import checked
from guarded import run_guarded
from models import Net, assert_close, reference

from benchmarks.graphs import lower
from voxc.frontend.models import import_onnx

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 1))))
# Channels, filters and groups: a stem, a dense layer, a narrow one and a depthwise one.
LAYERS = {"stem": (2, 16, 1), "dense": (16, 16, 1), "narrow": (5, 2, 1), "depthwise": (16, 16, 16)}
MODES = ["reflect", "edge", "wrap"]


def padded_layer(net, x, mode, layer, margins=(1,) * 6, **settings):
    channels, filters, groups = LAYERS[layer]
    x = net.Pad(x, [0, 0, *margins[:3], 0, 0, *margins[3:]], mode=mode)
    return net.Conv(x, net.normal(filters, channels // groups, 3, 3, 3), group=groups, **settings)


@seeds
@pytest.mark.parametrize("layer", LAYERS)
def test_padding_of_any_mode_is_read_in_place(layer, seed):
    net = Net(seed=[seed, len(layer)])
    draw, mode = net.random.integers, MODES[(seed + list(LAYERS).index(layer)) % 3]
    x = net.Relu(net.input((2, LAYERS[layer][0], *draw(4, [7, 9, 22]))))
    y = padded_layer(net, x, mode, layer, draw(0, 4, 6).tolist(), strides=[1, 1, int(draw(1, 3))])
    assert not any("extend" in kernel for kernel in checked(net, y, target=TARGETS[draw(2)]))


@pytest.mark.parametrize("layer", ["dense", "narrow"])
def test_a_blank_volume_stays_level_under_reflection(layer):
    net = Net()
    y = padded_layer(net, net.input(np.full((1, LAYERS[layer][0], 7, 9, 10), 3.7, np.float32)), "reflect", layer)
    (result,) = run_guarded(lower(import_onnx(net.model(y)), target := runnable("host")), target, net.feeds.values())
    assert not np.ptp(result, axis=(2, 3, 4)).any()


def enlarged_layer(net, x, factors):
    x = net.Resize(
        x, None, [1.0, 1.0, *factors], mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric"
    )
    return net.Conv(x, net.normal(16, 16, *[3] * len(factors)), net.normal(16), pads=[1] * 2 * len(factors))


@pytest.fixture
def small_layers_pay(monkeypatch):
    monkeypatch.setattr("voxc.graph.absorb._WIDE", 0)
    monkeypatch.setattr("voxc.graph.absorb._LARGE", 0)


@pytest.mark.parametrize("factors", [(2, 1, 1), (1, 2)])
def test_a_nearest_enlargement_is_never_stored(factors, small_layers_pay):
    net = Net()
    kernels = checked(net, enlarged_layer(net, net.input((2, 16, *(3, 4, 5)[-len(factors) :])), factors))
    assert not any("resize" in kernel for kernel in kernels)


@pytest.mark.parametrize("kind", ["enlarged", "reflect", "wrap"])
def test_at_any_size(kind, small_layers_pay):
    net, target = Net(), runnable("host")
    channels = 16 if kind == "enlarged" else 5
    x = net.input((1, channels, 2, 2, 2), declared=(1, channels, *"DHW"))
    y = enlarged_layer(net, x, (1, 2, 1)) if kind == "enlarged" else padded_layer(net, x, kind, "narrow")
    program = lower(import_onnx(net.model(y), typical_shapes={x: (1, channels, 12, 12, 24)}), target)
    assert not any(word in step.summary.operator for step in program.run for word in ("resize", "extend"))
    for number, volume in enumerate([(1 + (kind == "reflect"),) * 3, (5, 3, 19)]):
        values = net.normal(1, channels, *volume)
        (result,) = run_guarded(program, target, [values], number == 0, dict(zip("DHW", volume)))
        assert_close(result, reference(net.model(y), {x: values})[y])
