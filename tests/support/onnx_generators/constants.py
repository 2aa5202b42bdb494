"""Shapes, constants, branches and sequences."""

import math

import numpy as np
from onnx import helper, numpy_helper

from voxc.frontend.onnx.input_shapes import DTYPES, FLOATS

from .common import code, draws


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
