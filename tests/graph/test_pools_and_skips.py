"""Two passes over memory that join their neighbours: a max pooling, and the norm of a skip connection."""

import os

import numpy as np
import pytest
from cases import LEAKY, LIMITS, RELU, TARGETS, Builder, assert_close_where_finite, builder, concat, runnable, up
from guarded import run_guarded

from benchmarks.graphs import kernels_of
from voxc.autotune.candidate import build_reference
from voxc.graph import pools, skips
from voxc.ir.operators import Pooling
from voxc.records.codec import decode, encode
from voxc.schedules.choice import choose_lean
from voxc.schedules.cpu.templates.layered_winograd import LayeredWinograd
from voxc.schedules.cpu.templates.nested_winograd import NestedWinograd
from voxc.schedules.cpu.templates.row_winograd import RowWinograd
from voxc.schedules.cpu.templates.staged_winograd import StagedWinograd
from voxc.schedules.cpu.templates.winograd import Winograd

TEMPLATES = [Winograd, NestedWinograd, LayeredWinograd, StagedWinograd, RowWinograd]


def max_pool(b, x, window=(2, 2, 2), **settings):
    shape = {"batch": x.shape[0], "channels": x.shape[1], "volume": x.shape[2:]}
    return b.window(Pooling(**shape, kernel=window, **{"stride": window, "kind": "max", **settings}), x)


@pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 2))))
@pytest.mark.parametrize("template", TEMPLATES, ids=lambda template: template.name)
def test_a_convolution_takes_the_maxima(template, seed, monkeypatch):
    monkeypatch.setattr(pools, "_pays", lambda *_: True)
    b, target = builder("pool", template.name, seed), runnable(TARGETS[seed % 2])
    values = b.normal((b.pick([1, 2]), b.pick([16, 21]), *(b.pick(range(4, most)) for most in (8, 12, 20))))
    x = b.input(b.spoilt(values) if seed % 2 else values)
    y = b.conv(x, b.pick([16, 27]))
    residual = b.input(b.normal(y.shape))
    y = b.pick([lambda: y, lambda: b.activation(b.binary("add", y), RELU), lambda: b.binary("add", y, residual)])()
    y = max_pool(b, y, b.pick([(2, 2, 2), (1, 2, 2), (2, 1, 4), (1, 3, 3)]), ceil_mode=b.pick([False, True]))
    program = b.lower([y], target, [x, y, residual], template)
    assert [step.summary.template for step in program.run] == [template.name]
    for at_start in (False, True):
        assert_close_where_finite(run_guarded(program, target, b.inputs(), at_start)[0], b.values[y])


def pooled_layer(is_read_again=False, **settings):
    b = Builder(0)
    x = b.input(b.normal((1, 16, 8, 16, 24)))
    y = max_pool(b, between := b.conv(x, 32), **settings)
    outputs = [y, b.activation(between, RELU)] if is_read_again else [y]
    return kernels_of(b.finished(outputs, [x, *outputs]), runnable("x86-avx2"))


def test_a_pooled_kernel_is_recorded_and_has_a_plain_reference():
    (kernel,) = pooled_layer()
    assert kernel.pool and decode(encode(kernel)) == kernel and not kernel.bare().pool
    (variant,) = build_reference(kernel, runnable("x86-avx2")).manifest["variants"]
    assert [each["template"] for each in variant["kernels"]] == ["direct", "pool"]


def test_a_pooled_kernel_has_a_lean_default():
    (kernel,) = pooled_layer()
    assert choose_lean(kernel, runnable("x86-avx2"), "auto").pools


@pytest.mark.parametrize("case", [{"is_read_again": True}, {"kind": "average"}, {"stride": (1, 1, 1)}])
def test_other_poolings_keep_their_kernel(case):
    assert not any(kernel.pool for kernel in pooled_layer(**case))


@pytest.mark.parametrize(("batch", "is_up_normalised"), [(1, False), (2, False), (2, True)])
def test_the_readers_of_a_skip_normalise_it(batch, is_up_normalised, monkeypatch):
    monkeypatch.setattr(skips, "_LARGE", 0)
    b = Builder(batch)
    x = b.input(b.normal((batch, 8, 2, 4, 6)))
    skip = b.activation(b.norm(b.conv(x, 16, kernel=1)), LEAKY)
    enlarged = up(b, b.conv(skip, 16, kernel=1, stride=(2, 2, 2)), 24)
    enlarged = b.activation(b.norm(enlarged), LEAKY) if is_up_normalised else enlarged
    y = b.conv(concat(b, [enlarged, skip]), 16)
    program = b.check([y], runnable("x86-avx2"), [x, y], limit=LIMITS["network"])
    maps = [step.summary for step in program.run if step.summary.template == "elementwise"]
    assert all(np.prod(summary.shape[2:]) == 1 for summary in maps)
