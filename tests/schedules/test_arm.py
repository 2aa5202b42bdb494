"""The CPU templates on NEON: whole modules under QEMU against float64, and the instructions of their inner loops."""

import dataclasses
import os
import platform
import re

import cases
import pytest
import small_networks
import test_bfloat16
import test_expansions
import test_gradient_templates
import test_templates
from cases import LIMITS, assert_close, builder
from emulated import require_arm, run_module
from test_assembly import LAYERS, assembly, innermost_loops, layer
from test_templates import Direct, Map, StagedWinograd, Statistics, check_convolution

import voxc
import voxc_runtime
from benchmarks.graphs import build_module, kernels_of
from voxc.autotune.candidate import build_candidate
from voxc.codegen.lanes import _vector_around
from voxc.graph import chains
from voxc.ir.operators import Convolution, TransposedConvolution
from voxc.schedules.choice import choose
from voxc.target import load_target
from voxc_runtime import VoxcError

CPUS = {"arm64": "cortex-a53", "cortex-a72": "cortex-a72", "neoverse-n1": "neoverse-n1"}  # by QEMU's names
seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 1))))


@pytest.fixture
def target(request, monkeypatch):
    """One of the ARM targets, with the template tests' programs run as modules under QEMU."""
    require_arm()

    def run(program, target, inputs, at_start):
        return run_module(build_module(program, target), inputs, at_start, CPUS[target.name])

    monkeypatch.setattr(cases, "run_guarded", run)
    for tests in (test_templates, test_gradient_templates, test_expansions):
        monkeypatch.setattr(tests, "runnable", load_target)
    return builder(request.node.name).pick(list(CPUS))


@seeds
@pytest.mark.parametrize("kind", [Convolution, TransposedConvolution])
@pytest.mark.parametrize("template", list(test_templates.CHANNELS))
def test_convolution(template, kind, target, seed):
    check_convolution(builder(template.name, kind.__name__, seed), template, kind, target)


@seeds
@pytest.mark.parametrize("template", list(test_templates.CHANNELS)[:2])
def test_convolution_in_float64(template, target, seed):
    b = builder(template.name, "float64", seed)
    b.dtype = "float64"
    check_convolution(b, template, Convolution, target)


@seeds
@pytest.mark.parametrize("template", list(test_gradient_templates.CHANNELS))
def test_weight_gradient(template, target, seed):
    test_gradient_templates.test_weight_gradient(template, target, seed)


@seeds
def test_expansion(target, seed, monkeypatch):
    monkeypatch.setattr(chains, "_pays", lambda *_: True)
    test_expansions.test_random_pairs(None, target, seed)


@seeds
@pytest.mark.parametrize("kind", ["max", "average"])
def test_pooling(kind, target, seed):
    test_templates.test_pooling(kind, target, seed + (kind == "max"))


@seeds
@pytest.mark.parametrize("template", [Map, Statistics])
def test_norm_and_elementwise(template, target, seed):
    test_templates.test_norm_and_elementwise(template, target, seed)


@seeds
@pytest.mark.parametrize("template", [Direct, StagedWinograd], ids=lambda template: template.name)
def test_convolution_in_bfloat16(template, seed):
    require_arm()
    target = load_target("arm64").in_bfloat16[0]
    b, program, _, of_rounded = test_bfloat16.drawn_layer(template, Convolution, seed, target)
    (actual,) = run_module(build_module(program, target), b.inputs(), cpu="max")
    assert_close(actual, of_rounded, LIMITS["float32" if template is Direct else "bfloat16"])


def test_in_bfloat16_the_product_is_bfmmla_without_spills():
    require_arm()
    b, target = builder("bfmmla"), load_target("neoverse-n1").in_bfloat16[0]
    x = b.input(b.normal((1, 64, 2, 5, 12)))
    y = b.conv(x, 24, kernel=1)
    (kernel,) = kernels_of(b.finished([y], [x, y]), target, "bfloat16")
    best = max(innermost_loops(assembly("direct", kernel, target)), key=lambda loop: "".join(loop).count("bfmmla"))
    assert "".join(best).count("bfmmla") >= 0.4 * len(best)
    assert not [line for line in best if re.search(r"\b[qds]\d+, \[sp\b", line)]

    module = build_module(b.lower([y], target, [x, y], precision="bfloat16"), target)
    factors = (test_bfloat16.rounded(b.values[tensor]) for tensor in b.graph.nodes[0].inputs)
    assert_close(run_module(module, b.inputs(), cpu="max")[0], cases.convolve(b.graph.nodes[0].operator, *factors))


def test_a_bottleneck_and_a_head_in_bfloat16(monkeypatch):
    require_arm()
    monkeypatch.setattr(chains, "_pays", lambda *_: True)
    b, target = builder("pairs"), dataclasses.replace(load_target("arm64").in_bfloat16[0], l3_bytes=1024)
    x = b.input(b.normal((1, 10, 4, 7, 11)))
    y = b.conv(b.conv(b.activation(b.conv(x, 20, 1), cases.RELU), 20, groups=20), 9, 1)
    program = b.lower([y], target, [x], precision="bfloat16")
    bottleneck, head = (step.summary for step in program.run)
    assert bottleneck.knobs["paired"] and head.template == "turning_pointwise"
    (actual,) = run_module(build_module(program, target), b.inputs(), cpu="max")
    assert_close(actual, b.values[y], LIMITS["bfloat16"])


def test_a_unet_matches_under_qemu_and_refuses_another_processor(tmp_path):
    require_arm()
    model, x, expected = small_networks.unet()
    module = voxc.compile(model, "arm64")
    assert_close(run_module(module, [x])[0], expected, LIMITS["network"])
    module.save(tmp_path / "arm.voxc")
    if platform.machine() != "aarch64":
        with pytest.raises(VoxcError, match=f"is for Linux on aarch64, and this is Linux on {platform.machine()}"):
            voxc_runtime.load(tmp_path / "arm.voxc")


def test_a_tuning_candidate_is_cross_compiled():
    require_arm()
    kernel, target = layer("depthwise"), load_target("cortex-a72")
    package = build_candidate(kernel, choose(kernel, target, "auto"), target)
    assert {int.from_bytes(code[18:20], "little") for code in package.libraries.values()} == {183}  # ELF's AArch64


@pytest.mark.parametrize(
    ("name", "target"), [*((name, "arm64") for name in LAYERS), ("planar_winograd", "neoverse-n1")]
)
def test_the_product_is_fmla_without_spills(name, target):
    form = r"v\d+\.4s" if "depthwise" in name else r"v\d+\.s\[\d\]"

    def multiply_adds(loop):
        return sum(bool(re.fullmatch(rf"fmla\tv\d+\.4s, v\d+\.4s, {form}", line)) for line in loop)

    text = assembly(name, layer(name), load_target(target))
    best = max(innermost_loops(text), key=lambda loop: multiply_adds(loop) / len(loop))
    assert multiply_adds(best) >= max(8, 0.4 * len(best))
    stack = "sp|x29" if re.search(r"\tx29, sp", text) else "sp"  # x29 is a frame pointer only if it is set from sp
    assert not [line for line in best if re.search(rf"\b[qds]\d+, \[({stack})\b|^(dup|ld1r)", line)]
    if "depthwise" not in name and name != "direct_gradient":  # their scalars are neighbours, and share a load
        assert any(line.endswith(".s[3]") for line in best)


@pytest.mark.parametrize("offsets", [{0}, {0, 1, 2}, {3, 4, 5, 6, 7, 8, 9}, {0, 1, 2, 3, 64, 65, 66, 67}])
def test_a_shared_load_reads_only_what_the_loop_reads(offsets):
    for offset in offsets:
        start, lanes = _vector_around(offset, offsets, 4)
        assert {offset} <= set(range(start, start + lanes)) <= offsets
