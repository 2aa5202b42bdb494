"""For each ONNX operator, a function that draws one use of it. `d` is an `onnx_comparison.Case`."""

import math

import numpy as np
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_comparison import schema, with_arrays

from voxc.frontend.onnx.input_shapes import DTYPES, FLOATS

GENERATORS = {}


def draws(operators):
    def register(generator):
        GENERATORS.update(dict.fromkeys(operators.split(), generator))
        return generator

    return register


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def by_order(d, nan):
    """For an operator that only chooses among its values. ONNX Runtime sees large numbers for NaN and infinities."""

    def hidden(x):
        return np.nan_to_num(x, nan=nan, posinf=1000, neginf=-1000) if x.dtype.kind == "f" else x

    def shown(y):
        return np.select([y == nan, y == 1000, y == -1000], [np.nan, np.inf, -np.inf], y) if y.dtype.kind == "f" else y

    d.oracle = lambda run, model, feeds: list(map(shown, run(*with_arrays(model, feeds, hidden))))


def interpolates(d, spoiled=False):
    """ONNX Runtime multiplies by weights of 0, and so makes a NaN of a neighbour that has no part in the result.

    `spoiled` marks where PyTorch does so.
    """

    def oracle(run, model, feeds):
        def with_odd_values_as(number):
            def replaced(x):
                return np.where(np.isfinite(x), x, number * (1 + np.random.default_rng(0).random(x.shape))).astype(
                    x.dtype
                )

            return run(*with_arrays(model, feeds, replaced))[0]

        (exact,), without, large = run(model, feeds), with_odd_values_as(0), with_odd_values_as(1e4)
        has_no_part = np.abs(large - without) < 0.05
        d.also_right = lambda y: (
            ~np.isfinite(exact) & (~np.isfinite(y) | has_no_part & np.isclose(y, without, 2e-3, 2e-3))
            | spoiled & np.isnan(y)
        )
        return [exact]

    d.oracle = oracle


def extremes(d, values):
    """With the ends of an integer type's range."""
    if values.dtype.kind not in "iu" or not d.special:
        return values
    ends = np.array([np.iinfo(values.dtype).min, np.iinfo(values.dtype).max], values.dtype)
    return np.where(d.random.random(values.shape) < 0.3, d.random.choice(ends, values.shape), values)


@draws("""Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""")
def unary(d):
    d.pointwise = True
    numbers = {name: d.maybe(0.25, 1.0, 1.5, 3.0) for name in ("alpha", "beta", "gamma", "bias", "lambd")}
    if d.operator in ("LeakyRelu", "Elu", "Selu", "HardSigmoid", "ThresholdedRelu", "Swish") and d.chance(0.3):
        numbers["alpha"] = d.pick(0.0, -0.5)
    signs = {f"detect_{sign}": d.maybe(0, 1) for sign in ("negative", "positive")}
    smallest = 1 if d.operator in ("Celu", "Elu", "Selu") else 1e-4  # ONNX Runtime subtracts 1 from exp(x)
    values = d.values(d.shape(0, 6), scale=d.pick(smallest, 1, 1, 1, 4, 40))
    x, form = d.given(values), d.maybe("none", "tanh")
    if (d.operator, d.dtype) == ("Gelu", "float64"):  # ONNX Runtime rounds its constants to float32
        d.oracle = lambda *_: [torch.nn.functional.gelu(torch.from_numpy(values), approximate=form or "none").numpy()]
    return d.make(x, approximate=form, **numbers, **signs)


@draws("Add Sub Mul And Or Xor BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual")
def binary(d):
    d.pointwise, shape = True, d.shape(0, 6)
    a, b = (d.given(extremes(d, d.values(d.part_of(shape)))) for _ in range(2))
    return d.make(a, a if d.chance(0.15) else b)


@draws("Div Mod")
def division(d):
    d.pointwise, shape = True, d.shape()
    a, b = extremes(d, d.values(d.part_of(shape), scale=d.pick(1, 1000))), d.values(d.part_of(shape))
    if not d.is_float:  # ONNX Runtime fails on these
        b = np.where((b == 0) | (b == -1), 3, b).astype(d.dtype)
    return d.make(d.given(a), d.given(b), fmod=1 if d.is_float and d.opset < 28 else d.maybe(0, 1))


@draws("Pow")
def power(d):
    d.pointwise, shape, dtype = True, d.shape(), d.type_of(1) if d.opset >= 12 else d.dtype
    exponent = d.values(d.pick([], d.part_of(shape)), dtype, scale=2)
    if not d.is_float:
        exponent = np.array(d.between(0, 5, exponent.shape), dtype)
    return d.make(d.tensor(d.part_of(shape)), d.given(exponent))


@draws("BitShift")
def shift(d):
    shape, bits = d.shape(), np.iinfo(d.dtype).bits
    counts = np.array(d.between(-2 * (d.dtype[0] == "i"), bits + 2, d.part_of(shape)), d.dtype)
    return d.make(d.given(extremes(d, d.values(shape))), d.given(counts), direction=d.pick("LEFT", "RIGHT"))


@draws("Max Min Sum Mean")
def several(d):
    shape = d.shape()
    return d.make(*(d.tensor(d.part_of(shape) if d.opset > 7 else shape) for _ in range(d.between(1, 4))))


@draws("PRelu")
def prelu(d):
    d.pointwise, shape = True, d.shape(0, 6)
    return d.make(d.tensor(shape), d.tensor(d.part_of(shape)))


@draws("Clip")
def clip(d):
    d.pointwise = True
    if d.opset < 11:
        return d.make(d.tensor(d.shape()), min=d.maybe(-1.0, 0.0, 0.25), max=d.maybe(0.5, 6.0))
    return d.make(d.tensor(d.shape(0, 6)), *(d.tensor([]) if d.chance(0.7) else None for _ in range(2)))


@draws("Where")
def where(d):
    """Also after a chain of arithmetic and comparisons, which a compiler might simplify as if there were no NaN."""
    d.pointwise, shape = True, d.shape()
    if d.chance():
        d.dtype = d.type_of(1)
        return d.make(d.tensor(d.part_of(shape), "bool"), d.tensor(d.part_of(shape)), d.tensor(d.part_of(shape)))
    d.dtype, d.special = "float32", True
    terms = [d.tensor(shape), d.tensor(d.part_of(shape)), d.constant(d.pick(0.0, 1.0, -1.0, 3.0, math.inf, math.nan))]
    comparisons = [name for name in ("Less", "Greater", "LessOrEqual", "GreaterOrEqual") if schema(name, d.opset)]
    comparisons += ["Equal"] * (d.opset >= 11)

    def test():
        result = d.node(d.pick(*comparisons), d.pick(*terms), d.pick(*terms))
        return d.Not(result) if d.chance() else result

    for _ in range(d.between(0, 3)):
        terms.append(d.node(d.pick("Add", "Sub", "Mul", "Div", "Max", "Min"), d.pick(*terms), d.pick(*terms)))
    condition = d.node(d.pick("And", "Or", "Xor"), test(), test()) if d.chance() else test()
    return d.make(condition, terms[-1], d.pick(*terms))


@draws("Cast CastLike")
def cast(d):
    d.pointwise, to = True, d.pick(*DTYPES)
    if d.is_float and "int" in to:  # what does not fit is undefined
        values = np.clip(d.values(d.shape(), scale=30, special=False), -100 * (to[0] == "i"), 100)
    else:
        values = extremes(d, d.values(d.shape(), scale=d.pick(1, 1e4)))
    return d.make(d.given(values), *([d.tensor([2], to)] if d.operator == "CastLike" else []), to=code(to))


@draws("Dropout")
def dropout(d):
    settings = {"ratio": d.maybe(0.0, 0.5), "training_mode": d.maybe(False), "seed": d.maybe(1)}
    return d.make(d.tensor(d.shape()), outputs=d.pick(1, 2) if d.opset >= 12 else 1, **settings)


@draws("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""")
def reduction(d):
    shape = d.shape(0, 3 if d.operator == "ReduceProd" else 5)
    x = d.values(shape)
    if d.operator == "ReduceLogSum":
        x = np.abs(x) + np.ones((), d.dtype)
    if d.operator == "ReduceProd" and not d.is_float:
        x = np.where(d.random.random(shape) < 4 / x.size, x, np.sign(x) | 1).astype(d.dtype)
    if d.operator in ("ReduceMax", "ReduceMin"):
        by_order(d, 2000 if d.operator == "ReduceMax" else -2000)
    axes = d.maybe(d.axes(len(shape), 0))
    given, keep, noop = d.given(x), d.maybe(0, 1), d.maybe(0, 1)
    if d.operator == "ReduceLogSumExp" and not d.is_float:  # ONNX Runtime truncates each term
        over = tuple(axes or ()) if axes or (noop and d.opset >= 18) else None
        d.oracle = lambda *_: [np.logaddexp.reduce(x.astype(float), over, keepdims=keep != 0)]
    return d.make(given, axes=axes, keepdims=keep, noop_with_empty_axes=noop)


@draws("ArgMax ArgMin")
def place_of_extreme(d):
    shape = d.shape(1)
    by_order(d, 2000 if d.operator == "ArgMax" else -2000)
    return d.make(d.tensor(shape), axis=d.maybe(d.axis(shape)), keepdims=d.maybe(0, 1), select_last_index=d.maybe(0, 1))


@draws("Softmax LogSoftmax Hardmax")
def softmax(d):
    shape = d.shape(1, 5)
    if d.operator == "Hardmax":
        by_order(d, 2000)
    axis = d.axis(shape) if len(shape) == 1 else d.maybe(d.axis(shape))
    if d.operator == "LogSoftmax" and d.dtype == "float64" and d.special:  # ONNX Runtime takes NaN for 1e-20
        d.coarsest, d.oracle = "float32", lambda run, *both: run(*with_arrays(*both, np.float32))
    return d.make(d.tensor(shape, scale=d.pick(1, 1, 100)), axis=axis)


@draws("CumSum")
def cumulative_sum(d):
    shape = d.shape(1)
    axis = np.array(d.axis(shape), d.pick("int32", "int64"))
    return d.make(d.tensor(shape), axis=axis, exclusive=d.maybe(0, 1), reverse=d.maybe(0, 1))


@draws("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(d):
    if d.operator == "GlobalMaxPool":
        by_order(d, 2000)
    return d.make(d.tensor(d.shape(3, 5)), p=d.maybe(1, 2, 3, 5))


def window(d, dilates=True):
    """A volume, and the attributes of a window that fits it."""
    rank = d.between(1, 3)
    kernel, strides = d.between(1, 3, rank), d.maybe(d.between(1, 3, rank))
    padding = d.pick("NOTSET", "NOTSET", None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    dilates = dilates and "dilations" in d.schema.attributes and "SAME" not in str(padding)
    dilations = d.maybe(d.between(1, 2, rank)) if dilates else None
    volume = [(taps - 1) * gap + d.between(1, 5) for taps, gap in zip(kernel, dilations or [1] * rank)]
    pads = d.maybe(d.between(0, np.array(kernel * 2) - 1)) if padding in ("NOTSET", None) else None
    if "SAME" in str(padding) and strides:
        strides = np.minimum(strides, kernel).tolist()
    return volume, {
        "kernel_shape": kernel,
        "strides": strides,
        "dilations": dilations,
        "pads": pads,
        "auto_pad": padding,
    }


@draws("Conv ConvTranspose")
def convolution(d):
    volume, settings = window(d)
    kernel, groups, (channels, filters) = settings["kernel_shape"], d.pick(1, 1, 2, 3), d.between(1, 6, 2)
    weights = [groups * filters, channels] if d.operator == "Conv" else [groups * channels, filters]
    if d.operator == "ConvTranspose":
        strides, gaps = (np.array(settings[name] or [1] * len(kernel)) for name in ("strides", "dilations"))
        volume = np.maximum(volume, kernel).tolist()
        settings["output_padding"] = d.maybe(d.between(0, strides - 1))
        if not settings["pads"] and d.chance(0.3):
            whole = (np.array(volume) - 1) * strides + (np.array(kernel) - 1) * gaps + 1
            settings["output_shape"] = np.maximum(whole - d.between(0, 2, len(kernel)), volume).tolist()
    d.algorithm = "direct" if d.special else "auto"  # Winograd spreads a NaN over its tile
    settings["kernel_shape"] = d.maybe(kernel)
    x, w = d.tensor([d.between(1, 2), groups * channels, *volume]), d.tensor([*weights, *kernel], special=False)
    return d.make(x, w, d.tensor([groups * filters]) if d.chance() else None, group=groups, **settings)


@draws("MaxPool AveragePool LpPool")
def pool(d):
    volume, settings = window(d)
    settings |= {"count_include_pad": d.maybe(0, 1), "p": d.maybe(1, 2, 3), "storage_order": d.maybe(0, 1)}
    if settings["auto_pad"] in ("NOTSET", None) and d.operator != "LpPool":
        settings["ceil_mode"] = d.maybe(0, 1)
    if d.operator == "MaxPool":
        by_order(d, 2000)
    outputs = d.between(1, d.schema.max_output)
    return d.make(d.tensor([d.between(1, 2), d.pick(1, 3, 17), *volume]), outputs=outputs, **settings)


@draws("MaxUnpool")
def unpool(d):
    shape = [*d.between(1, 2, 2), *d.between(2, 3, d.between(1, 3))]
    kernel, pads = d.between(2, 3, len(shape) - 2), d.between(0, 1, len(shape) - 2) + [0] * (len(shape) - 2)
    full = math.prod(shape[:2]) * math.prod(size * taps - pad for size, taps, pad in zip(shape[2:], kernel, pads))
    places = d.random.permutation(full)[: math.prod(shape)].reshape(shape)
    return d.make(d.tensor(shape), d.given(places), kernel_shape=kernel, strides=kernel, pads=pads)


@draws("Col2Im")
def columns_to_image(d):
    d.dtype, rank = d.dtype if d.dtype != "bool" else "float32", d.between(2, 3)
    kernel, strides, gaps, before, after = (np.array(d.between(low, 2, rank)) for low in (1, 1, 1, 0, 0))
    volume = (kernel - 1) * gaps + d.between(1, 3, rank)
    if rank == 3:
        d.oracle = lambda run, model, feeds: ReferenceEvaluator(model).run(None, feeds)
    blocks = (volume + before + after - (kernel - 1) * gaps - 1) // strides + 1
    x = d.tensor([d.between(1, 2), d.between(1, 2) * math.prod(kernel), math.prod(blocks)])
    return d.make(x, volume, kernel, strides=strides.tolist(), dilations=gaps.tolist(), pads=[*before, *after])


@draws("BatchNormalization")
def batch_norm(d):
    shape = [d.between(3, 4), *d.shape(1, 5)]
    training, spatial = d.opset >= 9 and d.chance(), d.opset >= 9 or d.chance(0.7)
    each = shape[1:2] if spatial else shape[1:]
    parameters = [d.tensor(each, special=False) for _ in range(3)]
    variance = d.given(np.abs(d.values(each, special=False)) + np.ones((), d.dtype))
    settings = {"epsilon": d.maybe(1e-3, 0.5), "momentum": d.maybe(0.5), "spatial": int(spatial)}
    outputs = d.schema.max_output if training else 1
    x = d.tensor(shape, scale=0.9)
    results = d.make(x, *parameters, variance, outputs=outputs, training_mode=int(training), **settings)
    return results[: d.pick(1, 3)] if training else results


def spread(d, shape):
    """No two neighbours are close, so that a variance is never just a rounding error."""
    steps = sum(np.indices(shape)) % 2 * 4
    return d.given((d.values(shape, scale=0.5) + steps).astype(d.dtype))


@draws("InstanceNormalization GroupNormalization")
def instance_norm(d):
    groups, d.coarsest = d.between(1, 3), "float32"  # of its statistics, by default
    shape = [d.between(1, 2), groups * d.pick(1, 2, 9), *d.between(1, 3, d.between(0, 3)), d.between(2, 20)]
    parameters = (d.tensor(shape[1:2], special=False) for _ in range(2))
    return d.make(spread(d, shape), *parameters, epsilon=d.maybe(1e-3, 0.5), num_groups=groups)


@draws("LayerNormalization RMSNormalization")
def layer_norm(d):
    shape, d.coarsest = [*d.shape(0, 3), d.between(2, 20)], "float32"
    axis = d.maybe(d.axis(shape))
    normalised = shape[-1 if axis is None else axis :]
    count = d.between(2, len(d.schema.inputs)) - 1
    parameters = (d.tensor(d.pick(normalised, d.part_of(normalised)), special=False) for _ in range(count))
    outputs = d.between(1, d.schema.max_output)
    return d.make(spread(d, shape), *parameters, axis=axis, epsilon=d.maybe(1e-3, 0.5), outputs=outputs)


@draws("MeanVarianceNormalization")
def mean_variance_norm(d):
    shape = d.between(2, 4, 4)
    return d.make(spread(d, shape), axes=d.maybe(sorted(axis % 4 for axis in d.axes(4))))


@draws("LRN")
def local_response_norm(d):
    x, size = d.values(d.shape(3, 5)), d.between(1, 5)
    alpha, beta, bias = d.maybe(0.5, 2.0), d.maybe(0.5, 1.0), d.maybe(0.5, 2.0)
    if d.special or x.ndim != 4 or size % 2 == 0:  # ONNX Runtime's running sum never recovers from a NaN
        squares = np.square(x, dtype=np.float64)
        sums = [squares[:, max(0, c - (size - 1) // 2) : c + size // 2 + 1].sum(1) for c in range(x.shape[1])]
        d.oracle = lambda *_: [x / ((bias or 1) + (alpha or 1e-4) / size * np.stack(sums, 1)) ** (beta or 0.75)]
    return d.make(d.given(x), size=size, alpha=alpha, beta=beta, bias=bias)


@draws("Gemm")
def gemm(d):
    rows, terms, columns = (d.pick(1, 2, 3, 17, 20) for _ in range(3))
    flips = d.maybe(0, 1), d.maybe(0, 1)
    a, b = (d.tensor(shape[:: -1 if flip else 1]) for shape, flip in zip([(rows, terms), (terms, columns)], flips))
    c = d.tensor(d.part_of([rows, columns])) if d.opset < 11 or d.chance(0.7) else None
    alpha, beta = (d.maybe(1.0, 1.0, 2.0, 0.5 if d.is_float else 3.0, zero) for zero in (1.0, 0.0))
    return d.make(a, b, c, transA=flips[0], transB=flips[1], alpha=alpha, beta=beta)


def matrix_shapes(d):
    batch, (rows, terms, columns) = d.between(1, 3, d.between(0, 2)), (d.pick(1, 2, 3, 17, 20) for _ in range(3))
    left, right = [*d.part_of(batch), rows, terms], [*d.part_of(batch), terms, columns]
    return [[terms] if d.chance(0.15) else shape for shape in (left, right)]


@draws("MatMul")
def matmul(d):
    return d.make(*map(d.tensor, matrix_shapes(d)))


@draws("MatMulInteger")
def integer_matmul(d):
    (left, right), other = matrix_shapes(d), d.type_of(1)
    columns = right[-1:] if len(right) == 2 and d.chance() else []
    origins = (d.tensor(shape, dtype) if d.chance(0.7) else None for shape, dtype in (([], d.dtype), (columns, other)))
    return d.make(d.given(extremes(d, d.values(left))), d.tensor(right, other), *origins)


@draws("Einsum")
def einsum(d):
    equation = d.pick(
        *("ij,jk->ik", "bij, bjk -> bik", "ij->ji", "ii->i", "ii", "ij->", "i,i", "i,j->ij", "kj,ji", "ij,jk,kb->ib"),
        *(
            "...ij,...jk->...ik",
            "...ii->...i",
            "i...,i...->...",
            "...j,j",
            "bij,bkj->bki",
            "Ji,iB",
            "ij,ij->j",
            ",i->i",
        ),
    )
    sizes, batch = {letter: d.between(1, 5) for letter in "bijkBJ"}, d.between(1, 3, d.between(0, 2))
    terms = equation.replace(" ", "").replace("...", ".").partition("->")[0].split(",")
    shapes = [
        [n for at in term for n in ([d.pick(m, m, 1) for m in batch] if at == "." else [sizes[at]])] for term in terms
    ]
    d.special = d.special and len(terms) < 3  # the order of the sums then matters
    return d.make(*map(d.tensor, shapes), equation=equation)


def quantisation(d, shape, real, integer):
    """A scale and a zero point for a tensor, an axis or blocks, and the attributes that say which."""
    sizes, settings = d.pick([], [], [1]), {}
    if shape and d.opset >= 13 and d.chance(0.6):
        settings["axis"] = axis = d.axis(shape)
        sizes = [shape[axis]]
        if d.opset >= 21 and shape[axis] > 2 and d.chance():
            settings["block_size"], sizes = d.between(2, shape[axis] - 1), list(shape)
            sizes[axis] = math.ceil(shape[axis] / settings["block_size"])
    scales = d.random.choice([0.25, 1, 2] if real == "float16" else [0.01, 0.1, 0.25, 1, 3], sizes)
    origin = d.given(extremes(d, d.values(sizes, integer))) if integer != "int32" and d.chance(0.8) else None
    return d.given(np.asarray(scales, real)), origin, settings


@draws("QuantizeLinear")
def quantise(d):
    d.dtype, shape, integer = d.dtype if d.is_float else "float32", d.shape(), d.type_of(2)
    integer = integer if integer != "int32" else "int8"
    scale, origin, settings = quantisation(d, shape, d.dtype, integer)
    x = d.tensor(shape, scale=d.pick(1, 30, 1000))
    return d.make(x, scale, origin, output_dtype=d.maybe(code(integer)), **settings)


@draws("DequantizeLinear")
def dequantise(d):
    d.pointwise, shape = True, d.shape()
    scale, origin, settings = quantisation(d, shape, d.type_of(1), d.dtype)
    return d.make(d.given(extremes(d, d.values(shape))), scale, origin, **settings)


@draws("DynamicQuantizeLinear")
def quantise_dynamically(d):
    return d.make(d.given(d.values(d.shape(), scale=d.pick(0, 0.9), special=False)), outputs=3)


@draws("Resize Upsample")
def resize(d):
    early = d.operator == "Upsample" or d.opset < 11
    mode = d.pick("nearest", "linear", "linear" if early else "cubic") if d.is_float else "nearest"
    rank = 2 if mode == "cubic" else d.between(2, 3) if mode == "linear" else d.between(1, 3)
    shape = [*d.between(1, 2, 2), *d.between(2, 7, rank)]
    factors = (1, 1.5, 2, 3) if d.operator == "Upsample" else (0.5, 0.5, 0.6, 0.75, 1, 1.5, 2, 2.3, 3)
    scales, sizes = [1.0, 1.0, *(float(d.pick(*factors)) for _ in range(rank))], [*shape[:2], *d.between(1, 12, rank)]
    if mode != "nearest":
        interpolates(d)
    if early:
        return d.make(d.tensor(shape), scales=scales, mode=mode)
    coordinates = ["half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners", "align_corners"]
    coordinates += ["half_pixel_symmetric"] * (d.opset >= 19) + ["tf_half_pixel_for_nn"] * (d.opset < 13)
    settings = {"mode": mode, "coordinate_transformation_mode": d.maybe(*coordinates)}
    if mode == "nearest":
        settings["nearest_mode"] = d.maybe("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    else:
        settings["antialias"] = d.maybe(0, 0, 1)
    if mode == "cubic":
        settings |= {"cubic_coeff_a": d.maybe(-0.5), "exclude_outside": d.maybe(0, 1)}
    if d.opset >= 18 and d.chance():
        settings["axes"] = axes = (d.random.permutation(rank) + 2).tolist()
        scales, sizes = [scales[axis] for axis in axes], [sizes[axis] for axis in axes]
    if by_sizes := d.chance():
        settings["keep_aspect_ratio_policy"] = d.maybe("stretch", "not_smaller") if "axes" in settings else None
    absent = np.zeros(0, np.float32) if d.opset < 13 else None
    return d.make(d.tensor(shape), absent, *([absent, sizes] if by_sizes else [scales]), **settings)


@draws("GridSample")
def grid_sample(d):
    d.dtype, rank = d.dtype if d.is_float else "float32", d.between(2, 3) if d.opset >= 20 else 2
    modes = [("bi" if d.opset < 20 else "") + mode for mode in ("linear", "cubic")[: 4 - rank]]
    batch = d.between(1, 2)
    x = d.values([batch, d.between(1, 3), *d.between(1, 5, rank)])
    grid = d.values([batch, *d.between(1, 4, rank), rank], scale=d.pick(0.5, 0.99, 3), special=False)
    settings = {"padding_mode": d.maybe("zeros", "border", "reflection"), "align_corners": d.maybe(0, 1)}
    mode = d.maybe("nearest", *modes)
    named = {None: "bilinear", "linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    operands = (torch.from_numpy(each).double() for each in (x, grid))
    peer = torch.nn.functional.grid_sample(
        *operands, named, settings["padding_mode"] or "zeros", bool(settings["align_corners"])
    )
    interpolates(d, peer.isnan().numpy())
    return d.make(d.given(x), d.given(grid), mode=mode, **settings)


@draws("AffineGrid")
def affine_grid(d):
    batch, rank = d.between(1, 2), d.between(2, 3)
    theta = d.tensor([batch, rank, rank + 1])
    aligned = d.maybe(0, 1)
    interpolates(d)
    return d.make(theta, [batch, 2, *d.between(1 + bool(aligned), 5, rank)], align_corners=aligned)


@draws("RoiAlign MaxRoiPool")
def regions(d):
    count, scale = d.between(1, 3), d.maybe(0.5, 2.0)
    x, samples = d.tensor([2, 2, *d.between(3, 8, 2)]), np.array(d.between(0, 1, count))
    corners = d.random.uniform(-1, 9, (count, 2, 2)) / (scale or 1)
    boxes = np.sort(corners, axis=1).reshape(count, 4).astype(np.float16).astype(d.dtype)
    if d.operator == "MaxRoiPool":
        by_order(d, 2000)
        boxes = np.column_stack([samples, boxes]).astype(d.dtype)
        return d.make(x, d.given(boxes), pooled_shape=d.between(1, 3, 2), spatial_scale=scale)
    interpolates(d)
    settings = {name: d.maybe(1, 2, 3) for name in ("output_height", "output_width", "sampling_ratio")}
    settings["coordinate_transformation_mode"] = d.maybe("half_pixel", "output_half_pixel")
    return d.make(x, d.given(boxes), d.given(samples), spatial_scale=scale, **settings)


@draws("Reshape")
def reshape(d):
    shape = d.shape(0, 6)
    sizes = d.random.permutation(shape + [1] * d.between(0, 1)).astype(int).tolist()
    zeros = d.maybe(0, 1) if d.opset >= 14 else None
    if sizes and d.chance():
        sizes[d.axis(sizes)] = -1
    sizes = [0 if [size] == shape[n : n + 1] and not zeros and d.chance() else size for n, size in enumerate(sizes)]
    return d.make(d.tensor(shape), shape=sizes, allowzero=zeros)


@draws("Flatten")
def flatten(d):
    shape = d.shape(1, 5)
    return d.make(d.tensor(shape), axis=d.maybe(d.axis(shape), d.axis(shape), len(shape)))


@draws("Squeeze Unsqueeze")
def squeeze(d):
    shape = d.shape(1, 5)
    axes = d.axes(len(shape))
    kept = [size for axis, size in enumerate(shape) if axis not in np.mod(axes, len(shape))]
    if d.operator == "Unsqueeze":
        return d.make(d.tensor(kept), axes=axes)
    for axis in axes:
        shape[axis] = 1
    return d.make(d.tensor(shape), axes=d.maybe(axes))


@draws("Transpose")
def transpose(d):
    shape = d.shape(0, 6)
    return d.make(d.tensor(shape), perm=d.maybe(d.random.permutation(len(shape)).tolist()))


@draws("Expand")
def expand(d):
    shape = d.shape()
    return d.make(d.tensor(d.part_of(shape)), shape=d.part_of(shape))


@draws("Tile")
def tile(d):
    shape = d.shape(1)
    return d.make(d.tensor(shape), repeats=d.between(1, 3, len(shape)))


@draws("Concat")
def concat(d):
    shape = d.shape(1, 6)
    axis = d.axis(shape)
    parts = [d.tensor(shape)]
    for _ in range(d.between(0, 3)):
        shape[axis] = d.between(0, 3)
        parts.append(d.pick(parts[0], d.tensor(shape) if shape[axis] else d.constant(d.values(shape))))
    return d.make(*d.random.permutation(parts).tolist(), axis=axis)


@draws("Split")
def split(d):
    shape, sizes = d.shape(1), d.between(1, 3, d.between(1, 3))
    axis = d.maybe(d.axis(shape))
    if d.chance():
        shape[axis or 0] = sum(sizes)
        return d.make(d.tensor(shape), axis=axis, split=sizes, outputs=len(sizes))
    shape[axis or 0] = 3 * len(sizes) - (d.between(0, len(sizes) - 1) if d.opset >= 18 else 0)
    return d.make(d.tensor(shape), axis=axis, num_outputs=len(sizes), outputs=len(sizes))


@draws("Slice")
def slice_(d):
    shape = d.shape(1)
    axes = d.maybe(d.axes(len(shape)))
    starts, ends, steps = [], [], []
    for size in [shape[axis] for axis in axes] if axes else shape[: d.between(1, len(shape))]:
        step = d.pick(1, 1, 2, 3, -1, -2) if d.opset >= 10 else 1
        first, last = sorted(d.between(0, size - 1, 2), reverse=step < 0)
        far, end = d.pick(100, 2**63 - 2) * (1 if step > 0 else -1), last + (1 if step > 0 else -1)
        starts.append(d.pick(first, first - size, -far))
        ends.append(d.pick(end, end - size, far) if 0 <= end < size else far)
        steps.append(step)
    return d.make(d.tensor(shape), starts=starts, ends=ends, axes=axes, steps=steps if set(steps) != {1} else None)


@draws("Pad")
def pad(d):
    shape, mode = d.shape(1), d.maybe("constant", "reflect", "edge", *["wrap"] * (d.opset >= 19))
    axes = d.maybe(d.axes(len(shape))) if d.opset >= 18 else None
    sizes = np.array([shape[axis] for axis in axes] if axes else shape)
    crops = (sizes - 1) // 2 * d.pick(0, 0, 1)
    pads = d.between(
        -np.tile(crops, 2), np.tile(np.minimum(sizes - 1 - 2 * crops, 3) if mode == "reflect" else 3 + 0 * sizes, 2)
    )
    fill = d.tensor([]) if d.opset >= 11 and d.chance() else None
    return d.make(d.tensor(shape), pads=pads, mode=mode, axes=axes, constant_value=fill, value=d.maybe(1.5, -math.inf))


@draws("DepthToSpace SpaceToDepth")
def blocks(d):
    size, (samples, channels, height, width) = d.between(1, 3), d.between(1, 3, 4)
    deep, wide = [channels * size * size, height, width], [channels, height * size, width * size]
    x = d.tensor([samples, *(deep if d.operator == "DepthToSpace" else wide)])
    return d.make(x, blocksize=size, mode=d.maybe("DCR", "CRD"))


@draws("Trilu")
def triangle(d):
    diagonal = d.given(np.int64(d.between(-4, 4))) if d.chance(0.7) else None
    return d.make(d.tensor(d.shape(2)), diagonal, upper=d.maybe(0, 1))


def indices(d, places, sizes):
    """Some count from the end."""
    from_end = d.random.random(np.shape(places)) < (0.3 if d.opset >= 11 else 0)
    return d.given(np.asarray(places - from_end * sizes, d.type_of(1)))


@draws("Gather")
def gather(d):
    shape = d.shape(1)
    axis = d.maybe(d.axis(shape))
    size = shape[axis or 0]
    return d.make(d.tensor(shape), indices(d, np.array(d.between(0, size - 1, d.shape(0, 2))), size), axis=axis)


def scatter_reduction(d):
    """Only with one may places repeat."""
    chosen = d.maybe("none", *["add", "mul"] * (d.opset >= 16), *["max", "min"] * (d.opset >= 18))
    if chosen in ("max", "min"):
        by_order(d, 2000 if chosen == "max" else -2000)
    return chosen, chosen not in (None, "none")


@draws("GatherElements Scatter ScatterElements")
def by_element(d):
    shape = d.shape(1)
    axis, sizes = d.maybe(d.axis(shape)), d.pick(shape, d.between(1, np.array(shape)))
    size, (reduction, repeats) = shape[axis or 0], scatter_reduction(d)
    places = np.argsort(d.random.random(shape), axis or 0)[tuple(map(slice, sizes))]
    if repeats or d.operator == "GatherElements":
        places = np.array(d.between(0, size - 1, sizes))
    updates = [] if d.operator == "GatherElements" else [d.tensor(sizes)]
    return d.make(d.tensor(shape), indices(d, places, size), *updates, axis=axis, reduction=reduction)


@draws("GatherND")
def gather_nd(d):
    shape = d.shape(1)
    batch = d.between(0, len(shape) - 1) if d.opset >= 12 else 0
    sizes = np.array(shape[batch : d.between(batch + 1, len(shape))])
    places = np.array(d.between(0, sizes - 1, [*shape[:batch], *d.shape(0, 2), len(sizes)]))
    return d.make(d.tensor(shape), indices(d, places, sizes), batch_dims=batch or None)


@draws("ScatterND")
def scatter_nd(d):
    shape, (reduction, repeats) = d.shape(1), scatter_reduction(d)
    sizes = shape[: d.between(1, len(shape))]
    count = d.between(1, min(math.prod(sizes), 6))
    outer = d.pick([count], [1, count], [count, 1], [])
    places = np.stack(np.unravel_index(d.random.choice(math.prod(sizes), outer, repeats), sizes), -1)
    updates = d.tensor(outer + shape[len(sizes) :])
    return d.make(d.tensor(shape), indices(d, places, np.array(sizes)), updates, reduction=reduction)


@draws("OneHot")
def one_hot(d):
    """ONNX Runtime has few mixtures of types, so it gets them all as float32."""
    shape, depth = d.shape(1, 3), d.between(1, 5)
    places = np.array(d.between(-7 if d.opset >= 11 and d.dtype[0] != "u" else 0, 7, shape), d.dtype)
    d.oracle = lambda run, model, feeds: run(*with_arrays(model, feeds, lambda x: x.astype(np.float32)))
    d.coarsest, values = "float32", d.tensor([2], d.type_of(2), special=False)
    return d.make(
        d.given(places), np.full(d.pick([], [1]), depth, d.type_of(1)), values, axis=d.maybe(d.axis([*shape, 1]))
    )


@draws("Shape Size")
def measure(d):
    shape = d.shape(1)
    return d.make(d.tensor(shape), start=d.maybe(0, -1, -9), end=d.maybe(len(shape), 9))


@draws("EyeLike")
def eye(d):
    return d.make(
        d.tensor(d.shape(2, 2)), k=d.maybe(-1, 1, 9), dtype=d.maybe(*map(code, ("float32", "int32", "int64")))
    )


@draws("Constant")
def constant(d):
    forms = [{"value_float": 0.1}, {"value_floats": [0.1, math.inf]}, {"value_int": -3}, {"value_ints": [1, 2**40]}]
    tensor = {"value": numpy_helper.from_array(d.values(d.shape(), d.pick(*(DTYPES if d.opset >= 9 else FLOATS))))}
    return d.Constant(**d.pick(tensor, *forms * (d.opset >= 12)))


@draws("ConstantOfShape")
def filled(d):
    value = {"value": numpy_helper.from_array(d.values([1], d.pick(*DTYPES)))} if d.chance(0.8) else {}
    return d.ConstantOfShape(d.Shape(d.tensor(d.shape(), "float32")), **value)


@draws("Range")
def range_(d):
    start, step = d.between(-5, 5), d.pick(1, 2, -1, -3, 0.25 if d.is_float else 4)
    return d.make(*(np.array(number, d.dtype) for number in (start, start + step * d.pick(1, 4.5, 7), step)))


@draws("NonZero Compress Unique TopK NonMaxSuppression")
def on_constants_only(d):
    d.constant_share, d.special, shape = 1, False, d.shape(1, 3)
    x, axis = d.values(shape), d.axis(shape)
    x.flat[0] = 1
    if d.operator == "Compress":
        return d.make(x, np.append(True, d.values([shape[axis] - 1], "bool")), axis=d.maybe(axis))
    if d.operator == "Unique":
        return d.make(x, axis=d.maybe(axis), sorted=d.maybe(0, 1), outputs=d.between(1, 4))
    if d.operator == "TopK":
        count = d.between(1, shape[axis])
        return d.make(x, k=count, K=[count], axis=axis, largest=d.maybe(0, 1), outputs=2)
    if d.operator == "NonMaxSuppression":
        boxes, scores = (d.random.random(sizes, np.float32) for sizes in ((2, 6, 4), (2, 2, 6)))
        return d.make(boxes, scores, [d.between(1, 4)], [0.3], [0.1], center_point_box=d.maybe(0, 1))
    return d.make(x)


@draws("If")
def branches(d):
    x, sides = d.tensor(d.shape(1), "float32"), {}
    for side, operator in (("then_branch", "Relu"), ("else_branch", "Neg")):
        result = helper.make_tensor_value_info(d.prefix + side, code("float32"), None)
        sides[side] = helper.make_graph([helper.make_node(operator, [x], [result.name])], side, [], [result])
    return d.If(d.Greater(d.Cast(d.Size(x), to=code("float32")), 6.0), **sides)


@draws("SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength ConcatFromSequence")
def sequence(d):
    d.dtype, shape, count = d.pick(*FLOATS, "int64"), d.shape(1, 3), d.between(2, 3)
    items = d.SequenceConstruct(*(d.tensor(shape) for _ in range(count)))
    place = np.array(d.between(-count, count - 1), d.pick("int32", "int64"))
    optional = [place] * d.chance(0.7)
    match d.operator:
        case "SequenceAt":
            return d.SequenceAt(items, place)
        case "SequenceLength":
            return d.SequenceLength(items)
        case "SequenceEmpty":
            items = d.SequenceInsert(d.SequenceEmpty(dtype=code(d.dtype)), d.tensor(shape))
        case "SequenceErase":
            items = d.SequenceErase(items, *optional)
        case "SequenceInsert":
            items = d.SequenceInsert(items, d.tensor(shape), *optional)
    stacks = d.between(0, 1)
    return d.ConcatFromSequence(items, axis=d.axis(shape + [1] * stacks), new_axis=stacks)


@draws("SplitToSequence")
def split_to_sequence(d):
    shape, sizes = d.shape(1, 3), d.between(1, 3, d.between(1, 3))
    axis = d.maybe(d.axis(shape))
    shape[axis or 0] = sum(sizes)
    split = d.maybe(sizes, np.int64(d.between(1, 4)))
    items = d.make(d.tensor(shape), split=split, axis=axis, keepdims=d.maybe(0, 1) if split is None else None)
    return [d.SequenceAt(items, 0), d.SequenceAt(items, -1), d.SequenceLength(items)]


@draws("Optional OptionalGetElement OptionalHasElement")
def optional(d):
    x = d.tensor(d.shape(), "float32")
    if d.operator != "OptionalHasElement":
        return d.OptionalGetElement(d.Optional(x))
    empty = d.Optional(type=helper.make_tensor_type_proto(code("float32"), [2]))
    return d.OptionalHasElement(d.pick(d.Optional(x), empty))
