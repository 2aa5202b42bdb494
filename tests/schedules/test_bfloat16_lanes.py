"""The lane-wise templates for processors, on tensors of 16 bits and on mixes of dtypes."""

import dataclasses
import os
import re

import numpy as np
import pytest
from cases import LEAKY, LIMITS, RELU, Builder, assert_close, assert_close_where_finite, builder, convolve
from guarded import run_guarded
from open_cases import check_open
from test_bfloat16 import TARGET, TWIN, rounded
from test_templates import templates_used

from benchmarks.graphs import kernels_of
from voxc.codegen.llvm import build
from voxc.graph import chains
from voxc.ir.operators import Convolution, Pooling, TransposedConvolution
from voxc.ir.scalar import Elementwise
from voxc.schedules.choice import choose
from voxc.schedules.cpu.steps import result
from voxc.schedules.cpu.templates.depthwise import Depthwise
from voxc.schedules.cpu.templates.depthwise_winograd import DepthwiseWinograd
from voxc.schedules.cpu.templates.expanded_depthwise import ExpandedDepthwise
from voxc.schedules.cpu.templates.sliding_depthwise import SlidingDepthwise
from voxc.target import load_target

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 1))))
TANH = Elementwise.of("tanh")
PAIRING = [Depthwise, SlidingDepthwise, ExpandedDepthwise]


def each(templates):
    return pytest.mark.parametrize("template", templates, ids=lambda template: template.name)


@pytest.fixture(autouse=True)
def join_only_for_that_template(monkeypatch, request):
    template = getattr(request.node, "callspec", None) and request.node.callspec.params.get("template")
    if template:
        monkeypatch.setattr(chains, "_pays", lambda *_: template.expands)


class Pairing(Builder):
    """Its random knobs take pairs of taps, or never do."""

    def __init__(self, paired, *labels):
        super().__init__(list(repr((paired, *labels)).encode()))
        self.paired = paired

    def random_knobs(self, template, kernel, target):
        if kernel.convolution.groups == 1:
            return choose(kernel, target, "direct")
        drawn = (Builder.random_knobs(self, template, kernel, target) for _ in range(500))
        return next(knobs for knobs in drawn if knobs.paired == self.paired)


def random_layer(b, template, kind=Convolution, *, narrow=True):
    """The input, what the depthwise layer reads, and its result."""
    filters = b.pick([32, 40, 54, 96])
    while True:
        window = b.random_window(kind, (5, 7, 25), channels=filters, filters=filters, groups=filters)
        if template.expands or template is DepthwiseWinograd:
            window = dataclasses.replace(window, dilation=(1, 1, 1))
        taps = [
            size // step if kind is TransposedConvolution else size for size, step in zip(window.kernel, window.stride)
        ]
        has_transform = template is not DepthwiseWinograd or window.kernel[0] > window.stride[0]
        if min(taps) > 0 and taps[0] * taps[1] > 1 and min(window.out_volume) > 0 and has_transform:
            break
    x = b.input(b.normal((window.batch, b.pick([16, 24, 70]) if template.expands else filters, *window.volume)))
    # No prologue has such an operand, so it is stored, in the 16 bits that its reader multiplies.
    source = b.binary("multiply", x, b.input(b.normal(x.shape))) if narrow else x
    if template.expands:
        source = b.activation(b.binary("add", b.conv(source, filters, 1)), RELU)
    return x, source, b.window(window, source)


def with_ending(b, y, ending):
    """A pointwise layer after it has the result stored in 16 bits."""
    if ending == "norm" and np.prod(y.shape[2:]) >= 8:
        return b.conv(b.norm(y), 16, 1)
    if ending == "residual":
        return b.binary("add", y, b.input(b.normal(y.shape)))
    return b.conv(b.activation(b.binary("add", y)), 16, 1)


def results(b, outputs, ports, template, target=TARGET):
    program = b.lower(outputs, target, ports, template, precision="bfloat16")
    assert template.name in templates_used(program)
    return [run_guarded(program, target, b.inputs(), at_start)[0] for at_start in (False, True)]


@seeds
@each([Depthwise, SlidingDepthwise])
def test_pairs_of_taps_give_the_sum_of_the_rounded_factors(template, seed):
    kind = (Convolution, TransposedConvolution)[(seed // 2 + (template is Depthwise)) % 2]
    b = Pairing(True, template.name, kind.__name__, seed)
    x, source, y = random_layer(b, template, kind)
    node, stored = b.graph.nodes[-1], rounded(b.values[source])
    expected = convolve(node.operator, stored, rounded(b.values[node.inputs[1]]))
    for actual in results(b, [y], [x, y], template, (TARGET, TWIN)[(seed + (template is Depthwise)) % 2]):
        assert_close(actual, expected)


@seeds
@each([*PAIRING, DepthwiseWinograd])
@pytest.mark.parametrize("paired", [False, True])
def test_any_mix_of_dtypes(template, paired, seed):
    b = Pairing(paired and template in PAIRING, template.name, paired, seed)
    x, _, y = random_layer(b, template, narrow=(seed + paired) % 2 == 0 or (paired and template is SlidingDepthwise))
    y = with_ending(b, y, ("norm", "activation", "residual")[(seed + paired) % 3])
    for actual in results(b, [y], [x, y], template):
        assert_close(actual, b.values[y], LIMITS["bfloat16"])


@seeds
@each(PAIRING)
def test_pairs_at_open_sizes(template, seed):
    b = Pairing(True, "open", template.name, seed)
    x, _, y = random_layer(b, template, narrow=seed % 2 == 0 or template is SlidingDepthwise)
    y = with_ending(b, y, ("activation", "norm")[seed % 2])
    assert template.name in templates_used(check_open(b, [y], TARGET, [x, y], template, precision="bfloat16"))


@each([SlidingDepthwise, DepthwiseWinograd])
def test_what_is_not_finite_lands_where_the_plain_formula_has_it(template):
    b = Pairing(template in PAIRING, "not finite", template.name)
    values = b.normal((1, 40, 4, 5, 9))
    values[0, 0, 0, 0, 0], values[0, 17, 3, 4, 8], values[0, 39, 2, 2, 4] = np.inf, -np.inf, np.nan
    x = b.input(values)
    y = b.conv(b.binary("multiply", x, b.input(np.ones_like(values))), 40, groups=40)
    for actual in results(b, [y], [x, y], template):
        assert_close_where_finite(actual, b.values[y], LIMITS["bfloat16"])


@pytest.mark.parametrize(("kind", "channels"), [("max", 19), ("average", 40)])
def test_pooling_statistics_and_maps_on_16_bits(kind, channels):
    b = builder("between products", kind, channels)
    x = b.input(b.normal((2, 16, 5, 7, 11)))
    y = b.conv(x, channels, 1)
    pooling = Pooling(kind=kind, batch=2, channels=channels, volume=y.shape[2:], kernel=(2, 3, 3), before=(0, 1, 1))
    y = b.conv(b.activation(b.norm(b.window(pooling, y)), TANH), 16, 1)
    kernels = kernels_of(b.finished([y], [x, y]), TARGET, "bfloat16")
    assert [kernel.source.dtype for kernel in kernels] == ["float32", *["bfloat16"] * 4]
    (actual,) = run_guarded(b.lower([y], TARGET, [x, y], precision="bfloat16"), TARGET, b.inputs())
    assert_close(actual, b.values[y], LIMITS["bfloat16"])


def test_a_large_bottleneck_is_joined_and_takes_pairs():
    b = Builder(0)
    x = b.input(b.normal((1, 16, 8, 56, 56)))
    y = b.conv(b.activation(b.conv(x, 96, 1), LEAKY), 96, groups=96, stride=(1, 2, 2))
    (kernel,) = kernels_of(b.finished([y], [x, y]), TARGET, "bfloat16")
    assert kernel.expansion and choose(kernel, TARGET, "auto").paired


@pytest.mark.parametrize("paired", [False, True])
def test_a_source_beyond_the_caches_is_prefetched(paired):
    b = Builder(0)
    x = b.input(b.normal((1, 64, 8, 32, 40)))
    y = b.conv(b.binary("multiply", x, b.input(b.normal(x.shape))), 64, groups=64)
    target = dataclasses.replace(TARGET, l3_bytes=TARGET.l2_bytes)
    kernel = kernels_of(b.finished([y], [x, y]), target, "bfloat16")[-1]
    assert "prefetch" in SlidingDepthwise((2, 4), 8, 2, paired=paired).schedule(kernel, target).script()


@each([Depthwise])
def test_pairs_with_statistics_of_a_result_that_is_stored_past_the_caches(monkeypatch, template):
    monkeypatch.setattr(result, "_STREAMED_BYTES", 0)
    b, target = (
        Pairing(True, "streams", template.name),
        dataclasses.replace(TARGET, name="streaming", streams_stores=True),
    )
    x = b.input(b.normal((1, 16, 5, 7, 19)))
    y = with_ending(b, b.conv(b.conv(x, 64, 1), 64, groups=64), "norm")
    for actual in results(b, [y], [x, y], template, target):
        assert_close(actual, b.values[y], LIMITS["bfloat16"])


def test_a_strip_of_pairs_keeps_its_sums_in_registers_and_shuffles_within_128_bits():
    b, target = Builder(0), load_target("x86-avx512").in_bfloat16[0]
    x = b.input(b.normal((1, 64, 4, 14, 14)))
    y = b.conv(x, 64, groups=64)
    (kernel,) = kernels_of(b.finished([y], [x, y]), target, "bfloat16")
    function = Depthwise((4, 7, 14), 7, 1, paired=True).schedule(kernel, target)
    code = build(function, target, "kernel")[0].inspect_source("asm")
    assert all(name in code for name in ("vdpbf16ps", "vpunpcklwd", "vcvtne2ps2bf16"))
    assert "vpermt2w" not in code and not re.search(r"zmm.*rsp|rsp.*zmm", code)
