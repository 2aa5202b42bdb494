"""Every CUDA template, compiled once with open sizes and run at drawn ones on the emulator, against float64."""

import os

import pytest
import test_cuda_templates as plain
import test_warp_templates as warps
from cases import OPERANDS
from cuda_cases import GPU
from open_cases import check_open
from test_gradient_templates import weight_gradient
from test_templates import templates_used
from test_warp_templates import HALVES, PRECISIONS, builder

from voxc.ir.operators import Convolution, Pooling, TransposedConvolution
from voxc.schedules.cuda.templates.direct import Direct
from voxc.schedules.cuda.templates.elementwise import Map, Pool, Statistics
from voxc.schedules.cuda.templates.gemm import Gemm
from voxc.schedules.cuda.templates.gradient_direct import DirectGradient
from voxc.schedules.cuda.templates.gradient_gemm import GemmGradient
from voxc.schedules.cuda.templates.runs import MapInRuns, PoolInRuns, StatisticsInRuns
from voxc.schedules.cuda.templates.slab_direct import Depthwise, Stem
from voxc.schedules.cuda.templates.tensor_convolution import TensorConvolution
from voxc.schedules.cuda.templates.tensor_gradient import TensorGradient
from voxc.schedules.cuda.templates.winograd import Winograd

# For a longer search, set VOXC_TEST_SEEDS.
seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 1))))


def check(b, outputs, channels_last, template, limit=None, precision="float32", most=(2, 5, 9, 19), mean=0):
    """As `cuda_cases.check`. The limit follows from the dtype and the precision."""
    names = b.pick(["N-DHW", "N-DHW", "N-DHW", "--DHW", "--D--", "N---W"])
    return templates_used(check_open(b, outputs, GPU, channels_last, template, most, names, mean, precision))


@seeds
@pytest.mark.parametrize("precision", ["float32", *HALVES])
def test_convolution_on_tensor_cores(precision, seed):
    b = builder("float32", "open tensor", precision, seed)
    warps.check_convolution(b, TensorConvolution, precision, check)


@seeds
@pytest.mark.parametrize(("template", "dtype"), [(Stem, "float32"), (Depthwise, "float16")])
def test_convolution_out_of_a_slab(template, dtype, seed):
    warps.check_convolution(builder(dtype, "open", template.name, seed), template, "float32", check)


@seeds
@pytest.mark.parametrize("template", [Gemm, Winograd, Direct])
def test_convolution_by_multiply_adds(template, seed):
    b = plain.builder("open", template.name, seed)
    plain.check_convolution(b, template, b.pick([Convolution, Convolution, TransposedConvolution]), check)


@seeds
@pytest.mark.parametrize("template", [TensorGradient, GemmGradient, DirectGradient])
def test_weight_gradient(template, seed):
    dtype, precision = PRECISIONS[seed % len(PRECISIONS) if template is TensorGradient else 0]
    b = builder(dtype, "open", template.name, seed)
    layer = (warps.random_layer if template is TensorGradient else plain.random_convolution)(b, Convolution, template)
    x, dy = b.input(b.normal(layer.input_shape)), b.input(b.normal(layer.output_shape))
    dw = weight_gradient(b, layer, x, dy)
    last = [tensor for tensor in (x, dy, dw) if b.pick([False, True, True])]
    assert template.name in check(b, [dw], last, template, precision=precision)


@seeds
@pytest.mark.parametrize(("template", "dtype"), [(Pool, "float32"), (PoolInRuns, "float16")])
def test_pooling(template, dtype, seed):
    b = builder(dtype, "open", template.name, seed)
    settings = {"ceil_mode": b.pick([False, True]), "count_padding": b.pick([False, True])}
    layer = b.random_window(Pooling, kind=b.pick(["max", "average"]), channels=b.pick([8, 24]), **settings)
    y = b.window(layer, x := b.input(b.normal(layer.input_shape)))
    last = [tensor for tensor in (x, y) if template is PoolInRuns or b.pick([False, True])]
    assert template.name in check(b, [y], last, template)


@seeds
@pytest.mark.parametrize("template", [Map, Statistics, MapInRuns, StatisticsInRuns])
def test_norm_and_elementwise(template, seed):
    in_runs = template in (MapInRuns, StatisticsInRuns)
    b = builder("float16" if template is MapInRuns else "float32", "open", template.name, seed)
    channels = b.pick([16, 24, 72] if in_runs else [1, 3, 21])
    shape = (b.pick([1, 2]), channels, *(int(b.random.integers(2, size)) for size in (6, 12, 40)))
    x, other = b.input(b.normal(shape)), b.input(b.normal(shape))
    y = b.binary(b.pick(list(OPERANDS)), b.activation(b.norm(x)), other)
    last = [tensor for tensor in (x, other, y) if in_runs or b.pick([False, True])]
    assert template.name in check(b, [y], last, template, mean=100 * (b.dtype == "float32"))
