"""The emitted instructions: vector multiply-adds in the inner loops, with their accumulators in registers."""

import dataclasses
import re

import pytest
from cases import TARGETS

from voxc.codegen import llvm as codegen
from voxc.ir.kernel import Applied, Kernel
from voxc.ir.operators import Convolution, WeightGradient
from voxc.ir.precision import Precision
from voxc.ir.scalar import Elementwise
from voxc.ir.view import View
from voxc.schedules.cpu import TEMPLATES
from voxc.target import load_target

LAYERS = {  # channels, filters, groups
    "winograd": (64, 96, 1),
    "staged_winograd": (64, 96, 1),
    "row_winograd": (3, 48, 1),
    "direct": (64, 96, 1),
    "depthwise": (54, 54, 54),
    "planar": (5, 5, 1),
    "planar_winograd": (5, 5, 1),
    "winograd_gradient": (64, 96, 1),
    "direct_gradient": (64, 96, 1),
    "depthwise_gradient": (54, 54, 54),
}


def weights_of(c):
    return View.planar((c.groups, c.group_filters, c.group_channels, *c.kernel), "float32")


def layer(name, epilogue=Kernel.epilogue):
    channels, filters, groups = LAYERS[name]
    padding = {"before": (1, 1, 1), "after": (1, 1, 1)}
    c = Convolution(
        batch=1, channels=channels, filters=filters, groups=groups, volume=(13, 30, 101), kernel=(3, 3, 3), **padding
    )
    layout = View.planar if "planar" in name else View.channels_last
    x, y = layout(c.input_shape, "float32"), layout(c.output_shape, "float32")
    if "gradient" in name:
        return Kernel(WeightGradient(c), x, View.planar(c.weight_shape, "float32"), gradient=y)
    return Kernel(c, x, y, weights_of(c), epilogue=epilogue)


def assembly(name, kernel, target):
    (template,) = (template for template in TEMPLATES if template.name == name)
    function = template.default(kernel, target).schedule(kernel, target)
    return codegen.build(function, target, "kernel")[0].inspect_source("asm")


def innermost_loops(text):
    """The instructions of each block that branches back to its own label."""
    pieces = re.split(r"^(\.LBB\w+):.*$", text, flags=re.MULTILINE)
    for label, block in zip(pieces[1::2], pieces[2::2], strict=True):
        lines = [line.strip() for line in block.splitlines() if re.match(r"\t[a-z]", line)]
        ends = [number for number, line in enumerate(lines) if line.endswith(label)]
        if ends:
            yield lines[: ends[-1] + 1]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", LAYERS)
def test_the_product_is_vector_multiply_adds_without_spills(name, target):
    target = load_target(target)
    register = {32: "%ymm", 64: "%zmm"}[target.vector_bytes]
    text = assembly(name, layer(name), target)

    def multiply_adds(loop):
        return sum(line.startswith("vfmadd") and "ps\t" in line and register in line for line in loop)

    def stores(loop, *, spilled):
        return sum(bool(re.search(r"mm\d+, \S*\(", line)) and ("%rsp" in line) == spilled for line in loop)

    # A transform stores its results as it goes. A product stores none, unless it is so short that it has no loop.
    products = [loop for loop in innermost_loops(text) if 8 * stores(loop, spilled=False) <= multiply_adds(loop)]
    best = max(products, key=lambda loop: multiply_adds(loop) / len(loop))
    assert multiply_adds(best) >= max(8, 0.35 * len(best))
    # LLVM keeps a depthwise gradient's inputs for the next voxel, and has to put a few of them on the stack.
    assert stores(best, spilled=True) <= (multiply_adds(best) // 16 if name == "depthwise_gradient" else 0)
    assert not re.search(r"\bvfmadd\w+ss\b", text)


@pytest.mark.parametrize("name", ["direct", "row_winograd", "staged_winograd"])
def test_in_bfloat16_the_product_is_dot_products_without_spills(name):
    c = Convolution(batch=1, channels=64, filters=96, volume=(9, 21, 49), kernel=(3, 3, 3), stride=(2, 2, 2))
    x, y = (View.channels_last(shape, "bfloat16") for shape in (c.input_shape, c.output_shape))
    kernel = Kernel(c, x, y, weights_of(c), precision=Precision("bfloat16"))
    text = assembly(name, kernel, load_target("x86-avx512").in_bfloat16[0])
    best = max(innermost_loops(text), key=lambda loop: sum(line.startswith("vdpbf16ps") for line in loop))
    assert sum(line.startswith("vdpbf16ps") and "%zmm" in line for line in best) >= 0.5 * len(best)
    assert not any(re.search(r"mm\d+, \S*\(", line) for line in best)
    assert "vcvtneps2bf16" in text and not re.search(r"\bcallq?\s+(__trunc|voxc_)", text)


@pytest.mark.parametrize("target", TARGETS)
def test_a_grouped_layer_shuffles_its_channels_and_gathers_none(target):
    c = dataclasses.replace(layer("depthwise").operator, channels=64, filters=64, groups=16)
    kernel = Kernel(
        c, *(View.channels_last(shape, "float32") for shape in (c.input_shape, c.output_shape)), weights_of(c)
    )
    text = assembly("depthwise", kernel, load_target(target))
    assert re.search(r"vshufps|vperm", text)
    assert not re.search(r"vinsertps|vgather", text)


@pytest.mark.parametrize("target", TARGETS)
def test_activations_call_no_library(target):
    steps = (Elementwise.of("silu"), Elementwise.of("tanh"), Elementwise.of("elu", (1.0,)), Elementwise.of("sigmoid"))
    text = assembly("depthwise", layer("depthwise", Applied(Elementwise.chain(steps))), load_target(target))
    assert "vdivps" in text
    assert not re.search(r"\bcallq?\t(?!mem)|\bvdivss", text)
