"""Windows, norms, products, quantisation and resampling."""

import math

import numpy as np
import torch
from onnx.reference import ReferenceEvaluator

from .common import by_order, code, draws, extremes, interpolates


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


@draws("Attention")
def attention(d):
    d.dtype, batch, groups, terms = d.dtype if d.is_float else "float32", *d.between(1, 2, 2), d.between(1, 5)
    d.coarsest = "float32"  # in which ONNX takes the root of the scale
    heads, queries, keys = groups * d.between(1, 2), d.between(1, 12), d.between(1, 12)
    shapes = [[batch, heads, queries, terms], *[[batch, groups, keys, terms]] * 2, *[[queries, keys]] * d.chance()]
    return d.make(*(d.tensor(shape, special=False) for shape in shapes), scale=d.maybe(0.3), is_causal=d.maybe(0, 1))


@draws("RotaryEmbedding")
def rotary_embedding(d):
    d.dtype, batch, heads, length, pairs = d.dtype if d.is_float else "float32", *d.between(1, 4, 4)
    turned, is_flat = d.maybe(2 * d.between(1, pairs)), d.chance()
    x = d.tensor([batch, length, heads * 2 * pairs] if is_flat else [batch, heads, length, 2 * pairs], special=False)
    places = [d.given(np.array(d.between(0, 5, (batch, length))))] if d.chance() else []
    angles = [*([6] if places else [batch, length]), (turned or 2 * pairs) // 2]
    settings = {"rotary_embedding_dim": turned, "num_heads": heads if is_flat or turned else None}
    return d.make(x, *(d.tensor(angles, special=False) for _ in "cs"), *places, interleaved=d.maybe(0, 1), **settings)


@draws("RNN GRU LSTM")
def recurrent(d):
    """ONNX Runtime has no `layout`, which ONNX's own node tests cover."""
    d.dtype, d.coarsest = "float32", "float32"
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[d.operator]
    direction, (steps, batch, terms, size) = d.maybe("forward", "reverse", "bidirectional"), d.between(1, 4, 4)
    ways, has_cell = 1 + (direction == "bidirectional"), d.operator == "LSTM"

    def tensor(*shape, share=1):
        return d.tensor(shape, scale=0.5, special=False) if d.chance(share) else None

    inputs = [tensor(steps, batch, terms), tensor(ways, gates * size, terms), tensor(ways, gates * size, size)]
    inputs += [tensor(ways, 2 * gates * size, share=0.7)]
    inputs += [d.given(np.array(d.between(0, steps, batch), np.int32)) if d.chance() else None]
    inputs += [tensor(ways, batch, size, share=0.5) for _ in range(1 + has_cell)]
    inputs += [tensor(ways, 3 * size, share=0.5)] * has_cell
    settings = {"direction": direction, "clip": d.pick(None, None, 0.4)}
    settings |= {"input_forget": d.maybe(0, 1), "linear_before_reset": d.maybe(0, 1)}
    if d.chance():
        # ONNX Runtime's RNN gives every activation a number from each list.
        with_numbers = ["HardSigmoid", "Affine", "ScaledTanh"]
        others = [] if d.operator == "RNN" else ["Relu", "Tanh", "Sigmoid", "Softsign", "LeakyRelu", "Elu"]
        settings["activations"] = [d.pick(*with_numbers, *others) for _ in range(functions * ways)]
        settings |= {f"activation_{key}": d.random.uniform(0.2, 0.9, 6).tolist() for key in ("alpha", "beta")}
    return d.make(*inputs, outputs=2 + has_cell, hidden_size=size, **settings)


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
