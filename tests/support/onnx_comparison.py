"""Draws small ONNX models from a seed, and compares voxc with ONNX Runtime on many of them in one module."""

import functools
import itertools

import numpy as np
import onnx
from models import Net, reference
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

import voxc
from voxc.frontend.onnx.input_shapes import DTYPES

LIMITS = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12}
_SCHEMA_TYPES = {"float32": "float", "float64": "double"}
# Where ONNX Runtime has no kernel for a type, it gets the same values in another.
_STAND_INS = {"f": ("float32",), "i": ("int64", "int32", "float64"), "u": ("int64", "int32"), "b": ("uint8",)}
_CASES_IN_A_MODULE = 48


@functools.cache
def schema(operator, opset):
    """None if the operator set does not have it."""
    try:
        found = onnx.defs.get_schema(operator, opset)
    except onnx.defs.SchemaError:
        return None
    return None if found.deprecated else found


class Case(Net):
    """One random use of an operator. A generator fills it in, and returns the names of the results."""

    def __init__(self, operator, opset, seed):
        super().__init__(opset, seed, prefix=f"{operator}.{'.'.join(map(str, seed))}/")
        self.operator, self.schema = operator, schema(operator, opset)
        self.dtype = self.type_of(0) if self.schema.inputs else "float32"
        self.constant_share = self.pick(0, 0, 0, 0.5, 0.5, 1, 1)
        self.special = self.chance(0.4)  # whether floats include NaN, infinities and zeros
        self.pointwise = False  # whether each result is held to its own size, not to the largest
        self.oracle = None  # from ONNX Runtime's function of the model and its feeds, to the function to trust
        self.also_right = None  # marks the elements of a result that the specification leaves open
        self.coarsest = "float64"  # of the types in which the reference rounds

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, share=0.5):
        return bool(self.random.random() < share)

    def maybe(self, *choices):
        return None if self.chance(0.3) else self.pick(*choices)

    def between(self, lowest, highest, count=None):
        return self.random.integers(lowest, np.add(highest, 1), count).tolist()

    def type_of(self, position):
        """A type that the schema allows for an input, and most often float32."""
        allowed = self.schema.inputs[position].types
        names = [name for name in DTYPES if any(f"tensor({_SCHEMA_TYPES.get(name, name)})" in t for t in allowed)]
        return "float32" if "float32" in names and self.chance(0.4) else self.pick(*names)

    @property
    def is_float(self):
        return self.dtype in LIMITS

    def shape(self, lowest=0, highest=4):
        """Small, but at times with an axis that is longer than a vector."""
        sizes = self.between(1, 4, self.between(lowest, highest))
        if sizes and self.chance(0.3):
            sizes[self.pick(-1, self.between(0, len(sizes) - 1))] = self.between(5, 37)
        return sizes

    def part_of(self, shape):
        """A shape that broadcasts to this one."""
        return [1 if self.chance(0.2) else size for size in shape[self.pick(0, self.between(0, len(shape))) :]]

    def signed(self, axis, rank):
        return axis - rank if self.opset >= 11 and self.chance() else axis

    def axis(self, shape):
        return self.signed(self.between(0, len(shape) - 1), len(shape))

    def axes(self, rank, fewest=1):
        return [
            self.signed(axis, rank) for axis in self.random.permutation(rank)[: self.between(fewest, rank)].tolist()
        ]

    def values(self, shape, dtype=None, scale=1, special=True):
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind != "f":
            lowest, highest = {"b": (0, 1), "u": (0, 9), "i": (-9, 9)}[dtype.kind]
            return self.random.integers(lowest, highest + 1, shape).astype(dtype)
        values = self.random.standard_normal(shape) * scale
        if self.chance(0.2) and scale >= 1:  # ties, and halves to round
            values = np.round(values * 2) / 2
        if self.special and special:
            odd = self.random.choice([np.nan, np.inf, -np.inf, 0, 1, -1], shape)
            values = np.where(self.random.random(shape) < self.pick(0.05, 0.3, 0.3, 0.9), odd, values)
        return np.asarray(values, np.float32).astype(dtype)

    def given(self, values):
        """As a constant or an input, and at times through a node that the operator may fuse with."""
        values = np.asarray(values)
        enter = self.constant if self.chance(self.constant_share) else self.input
        if values.dtype.kind == "f" and self.chance(0.1):
            return self.Sub(enter(values), np.zeros(values.shape, values.dtype))
        return self.Transpose(enter(values.T.copy())) if values.ndim > 1 and self.chance(0.1) else enter(values)

    def tensor(self, shape, dtype=None, **options):
        return self.given(self.values(shape, dtype, **options))

    def make(self, *inputs, outputs=1, **settings):
        """A setting becomes an attribute or a constant input, as the operator set has it, or else is left out."""
        inputs, names = list(inputs), [each.name for each in self.schema.inputs]
        settings = {name: value for name, value in settings.items() if value is not None}
        for name in [name for name in names if name in settings]:
            inputs += [None] * (names.index(name) + 1 - len(inputs))
            inputs[names.index(name)] = np.zeros(0, np.int64) if np.size(settings[name]) == 0 else settings[name]
        while inputs and inputs[-1] is None:
            inputs.pop()
        kept = {name: value for name, value in settings.items() if name in self.schema.attributes and np.size(value)}
        return self.node(self.operator, *inputs, outputs=outputs, **kept)


def with_arrays(model, feeds, change):
    """The model and its feeds, with each array changed."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in copy.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(numpy_helper.to_array(tensor))), tensor.name))
    feeds = {name: np.asarray(change(array)) for name, array in feeds.items()}
    for value in copy.graph.input:
        value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(feeds[value.name].dtype)
    return copy, feeds


def on_onnx_runtime(case, model, feeds):
    for stand_in in (case.dtype, *_STAND_INS[np.dtype(case.dtype).kind]):
        try:
            results = reference(*with_arrays(model, feeds, lambda x, to=stand_in: _recast(x, case.dtype, to)))
        except Exception as error:  # for a rare type it has several ways to say that it has no kernel
            if case.dtype == "float32" and not isinstance(error, NoKernel):
                raise
            continue
        if stand_in == "float32":
            case.coarsest = min(case.coarsest, stand_in)
        return list(results.values())
    raise LookupError


def _recast(array, old, new):
    if array.dtype == old == "uint64" != new and array.max(initial=0) >> 31:
        raise LookupError
    return array.astype(new) if array.dtype == old else array


def draw(generator, operator, opset, seed):
    """A case with its expected results. One that ONNX Runtime has no kernel for is drawn again."""
    for attempt in range(60):
        earlier = [number for number in range(opset, 6, -1) if schema(operator, number)]
        case = Case(operator, earlier[min(attempt // 4, len(earlier) - 1)], (*seed, attempt))
        names = generator(case)
        names = [names] if isinstance(names, str) else names
        model = case.model(*names)
        run = functools.partial(on_onnx_runtime, case)
        try:
            with np.errstate(all="ignore"):
                results = case.oracle(run, model, case.feeds) if case.oracle else run(model, case.feeds)
        except LookupError:
            continue
        outputs = onnx.shape_inference.infer_shapes(model, check_type=True).graph.output
        codes = [value.type.tensor_type.elem_type for value in outputs]
        if operator == "MeanVarianceNormalization":  # ONNX infers float32 for every type
            codes = [helper.np_dtype_to_tensor_dtype(np.dtype(case.dtype))]
        with np.errstate(all="ignore"):
            case.expected = {
                name: np.asarray(result).astype(helper.tensor_dtype_to_np_dtype(code)) if code else result
                for name, result, code in zip(names, results, codes, strict=True)
            }
        return case
    raise AssertionError(f"ONNX Runtime has no kernel for {operator}")


def findings(cases):
    """What is wrong, for each case that voxc refuses or gets wrong."""

    def kind(case):
        return case.opset

    for _, group in itertools.groupby(sorted(cases, key=kind), kind):
        group = list(group)
        for start in range(0, len(group), _CASES_IN_A_MODULE):
            yield from _findings(group[start : start + _CASES_IN_A_MODULE])


def _findings(cases):
    net = Net(cases[0].opset)
    for case in cases:
        net.nodes += case.nodes
        net.inputs += case.inputs
        net.initializers += case.initializers
        net.feeds |= case.feeds
    try:
        model = net.model(*(name for case in cases for name in case.expected))
        results = voxc.compile(model).run(net.feeds)
    except Exception as error:
        if len(cases) == 1:
            yield cases[0], f"{type(error).__name__}: {error}"
            return
        named = [case for case in cases if case.prefix in str(error)][:1] or cases[: len(cases) // 2]
        yield from _findings(named)
        yield from _findings([case for case in cases if case not in named])
        return
    for case in cases:
        if problems := [problem for name in case.expected if (problem := difference(case, name, results[name]))]:
            yield case, problems[0]


def difference(case, name, actual):
    expected = case.expected[name]
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"{name} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
    wrong = actual != expected
    if expected.dtype.kind == "f":
        limit = max(LIMITS[expected.dtype.name], LIMITS[case.coarsest])
        sizes = np.abs(np.nan_to_num(expected.astype(np.float64), posinf=0, neginf=0))
        # The terms of a sum are near 1, however far it cancels.
        scale = np.maximum(sizes, min(sizes.max(initial=0), 1)) if case.pointwise else sizes.max(initial=1)
        with np.errstate(invalid="ignore", over="ignore"):
            wrong &= actual.astype(case.coarsest) != expected  # a reference in float32 overflows sooner
            close = np.abs(actual.astype(np.float64) - expected) <= limit * scale + np.finfo(expected.dtype).tiny
        wrong = wrong & ~close & ~(np.isnan(actual) & np.isnan(expected))
    if case.also_right:
        wrong = wrong & ~case.also_right(actual)
    if wrong.any():
        return f"{name} has {actual[wrong][:4]} for {expected[wrong][:4]} at {np.argwhere(wrong)[:4].tolist()}"
    return None


def describe(case, problem):
    return f"{problem}\n{onnx.printer.to_text(case.model(*case.expected).graph)[:2000]}\n{str(case.feeds)[:500]}"
