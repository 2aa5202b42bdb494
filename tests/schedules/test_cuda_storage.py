"""The CUDA templates on tensors that each have a dtype of their own, and on padding that is not zeros."""

import os
from dataclasses import replace

import ml_dtypes
import pytest
from cases import LEAKY, LIMITS, Builder, assert_close
from cuda_cases import GPU, check, emulated, run_emulated
from models import Net, reference
from test_gradient_templates import weight_gradient

import voxc
from voxc.graph.retyping import retyped
from voxc.ir.graph import Tensor
from voxc.ir.operators import Convolution, Pooling
from voxc.schedules.cuda.templates.direct import Direct
from voxc.schedules.cuda.templates.elementwise import Map, Pool
from voxc.schedules.cuda.templates.gemm import Gemm
from voxc.schedules.cuda.templates.gradient_direct import DirectGradient
from voxc.schedules.cuda.templates.gradient_gemm import GemmGradient
from voxc.schedules.cuda.templates.winograd import Winograd

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 1))))
DTYPES = ["bfloat16", "float16", "float32"]


class MixedBuilder(Builder):
    """Its numbers are exact in every dtype, so only the rounding of a result is an error."""

    def normal(self, shape, scale=1.0, mean=0.0):
        return super().normal(shape, scale, mean).astype("float16").astype(ml_dtypes.bfloat16).astype("float32")

    def check_with(self, dtypes, result, template):
        """`dtypes` has those of the inputs, and then of the result."""
        ports = [*self.graph.inputs.values(), result]
        new = {tensor: Tensor(tensor.shape, dtype) for tensor, dtype in zip(ports, dtypes, strict=True)}
        arrays = [array.astype(dtype) for array, dtype in zip(self.inputs(), dtypes)]
        self.graph = replace(
            self.graph,
            inputs={name: new[tensor] for name, tensor in self.graph.inputs.items()},
            nodes=[retyped(node, new) for node in self.graph.nodes],
        )
        channels_last = [tensor for tensor in new.values() if self.pick([True, True, False])]
        program = self.lower([new[result]], GPU, channels_last, template)
        assert template.name in {step.summary.template for step in program.run}
        assert_close(run_emulated(program, arrays)[0], self.values[result], LIMITS[dtypes[-1]])


def layer(b, **settings):
    before, after = (tuple(int(size) for size in b.random.integers(0, 3, 3)) for _ in range(2))
    sizes = {"batch": b.pick([1, 2]), "channels": b.pick([5, 8]), "filters": b.pick([3, 8]), "volume": (3, 4, 7)}
    return Convolution(**sizes, kernel=(b.pick([1, 2]), 3, 3), before=before, after=after, **settings)


@seeds
@pytest.mark.parametrize("template", [Gemm, Winograd, Direct, GemmGradient, DirectGradient, Pool, Map])
def test_each_tensor_has_a_dtype_of_its_own(template, seed):
    b = MixedBuilder([seed, *template.name.encode()])
    convolution = layer(b)
    y = x = b.input(b.normal(convolution.input_shape))
    if template in (GemmGradient, DirectGradient):
        y = weight_gradient(b, convolution, x, b.input(b.normal(convolution.output_shape)))
    else:
        if template is Pool:
            sizes = {"batch": x.shape[0], "channels": x.shape[1], "volume": x.shape[2:]}
            y = b.window(Pooling(**sizes, kernel=(2, 2, 2), kind=b.pick(["max", "average"])), x)
        elif template is not Map:
            y = b.window(convolution, x)
        y = b.activation(b.binary("add", y, b.input(b.normal(y.shape))), LEAKY)
    b.check_with(DTYPES if seed == 0 else b.random.permutation(DTYPES).tolist(), y, template)


@seeds
@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("template", [Gemm, Winograd, Direct])
def test_padding_of_any_mode(template, mode, seed):
    b = Builder([seed, *f"{template.name} {mode}".encode()])
    stride = (1, 1, 1) if template is Winograd else (1, b.pick([1, 2]), b.pick([1, 2]))
    convolution = layer(b, padding_mode=mode, stride=stride)
    x = b.input(b.normal(convolution.input_shape))
    y = b.window(convolution, b.activation(b.binary("add", x), LEAKY) if b.pick([False, True]) else x)
    assert template.name in check(b, [y], [tensor for tensor in (x, y) if b.pick([True, False])], template)


def test_winograd_with_no_border_takes_a_prologue_that_names_its_values():
    b = Builder(0)
    x = b.activation(b.input(b.normal((1, 8, 6, 6, 6))), LEAKY)
    y = b.window(Convolution(batch=1, channels=8, filters=8, volume=(6, 6, 6), kernel=(3, 3, 3)), x)
    b.random_knobs = lambda *_: Winograd(block=(32, 16), registers=(4, 4), depth=8, buffers=2, tile=(4, 2, 2))
    assert "winograd" in check(b, [y], template=Winograd)


def test_neither_a_padding_nor_an_enlargement_is_stored():
    net = Net()
    x = net.Conv(net.Pad(net.input((1, 8, 3, 4, 5)), [0, 0, 1, 1, 1] * 2, mode="reflect"), net.normal(8, 8, 3, 3, 3))
    nearest = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    x = net.Resize(x, None, [1.0, 1.0, 2.0, 2.0, 2.0], **nearest)
    model = net.model(y := net.Conv(x, net.normal(4, 8, 3, 3, 3), pads=[1] * 6))
    with emulated():
        module = voxc.compile(model, GPU.name)
        assert_close(module(*net.feeds.values()), reference(model, net.feeds)[y])
    operators = [kernel["operator"].split()[0] for kernel in module._manifest["kernels"]]
    assert [operator for operator in operators if operator != "copy"] == ["conv", "deconv"]
