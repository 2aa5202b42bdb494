"""Opens axes of the cases of `onnx_comparison`, and compares one module with ONNX Runtime at two sets of sizes."""

import copy
import functools
import itertools
import warnings

import numpy as np
import onnx
from models import Net
from onnx_comparison import difference, on_onnx_runtime

import voxc
from voxc.frontend.models import import_onnx
from voxc.frontend.onnx.refusals import Limitation, Unsupported

_CASES_IN_A_MODULE = 24
_WITH_CHANNELS = ("Conv", "ConvTranspose", "AveragePool", "MaxPool", "LpPool", "DepthToSpace", "Normalization")


def opened(case, number):
    """None if voxc refuses it, by name. Axes of one length share a name, and those of 1 may broadcast, so they stay."""
    axes = [axis for value in case.inputs for axis in value.type.tensor_type.shape.dim]
    if case.operator.endswith(_WITH_CHANNELS) and case.chance(0.9):
        axes = [
            axis for value in case.inputs[:1] for at, axis in enumerate(value.type.tensor_type.shape.dim) if at != 1
        ]
    lengths = sorted({axis.dim_value for axis in axes} - {0, 1})
    if not (names := {size: f"case{number}_{size}" for size in lengths if case.chance(0.8)}):
        return None
    for axis in (axis for axis in axes if axis.dim_value in names):
        axis.dim_param = names[axis.dim_value]
    model = case.model(*case.expected)
    try:
        with warnings.catch_warnings(action="ignore"):  # that a name can have only one value
            sizes = import_onnx(model, typical_shapes=_shapes(case)).sizes
    except Unsupported as error:
        assert error.limitation in (Limitation.OPEN_SIZE, Limitation.EMPTY) and case.prefix in str(error), error
        return None
    except voxc.VoxcError as error:
        assert "empty" in str(error), error
        return None
    case.other = case
    for _ in range(8):
        may_shrink = case.operator != "MaxUnpool"  # ONNX Runtime does not check its indices
        new = {
            size: case.between(1 if may_shrink else size, 2 * size + 3) if case.chance(0.8) else size for size in names
        }
        new = {size: own if names[size] in sizes.names else size for size, own in new.items()}
        values = {names[size]: own for size, own in new.items()}
        broken = [each for each in sizes.requirements if not each.holds(values)]
        if other := _resized(case, model, values):
            if not broken:
                case.other = other
                break
            is_empty = any(not result.size for result in other.expected.values()) or "empty" in broken[0].reason
            assert is_empty or 1 in new.values() or _is_lenient(case), f"{values}: {broken[0].reason}"
    return case


def _is_lenient(case):
    """ONNX Runtime takes sizes for these that the specification does not."""
    return case.operator in ("Pad", "AffineGrid")


def _shapes(case):
    return {name: feed.shape for name, feed in case.feeds.items()}


def _resized(case, model, sizes):
    """The case with its feeds cut or repeated to other sizes, if ONNX Runtime takes those."""
    if case.also_right or case.operator in ("LRN", "Gelu", "ReduceLogSumExp"):  # their references know the first shapes
        return None
    other, fixed = copy.copy(case), onnx.ModelProto.FromString(model.SerializeToString())
    other.feeds = {}
    for value in fixed.graph.input:
        axes, feed = value.type.tensor_type.shape.dim, case.feeds[value.name]
        for axis in (axis for axis in axes if axis.dim_param):
            axis.dim_value = sizes[axis.dim_param]
        places = (np.arange(axis.dim_value) % max(size, 1) for axis, size in zip(axes, feed.shape))
        other.feeds[value.name] = np.asarray(feed[np.ix_(*places)])
    run = functools.partial(on_onnx_runtime, other)
    try:
        import_onnx(fixed)
        with np.errstate(all="ignore"):
            results = case.oracle(run, fixed, other.feeds) if case.oracle else run(fixed, other.feeds)
            other.expected = {
                name: np.asarray(y).astype(x.dtype) for (name, x), y in zip(case.expected.items(), results)
            }
    except Exception:
        return None
    return other


def open_findings(cases):
    """For cases from `opened`."""
    for _, group in itertools.groupby(sorted(cases, key=lambda case: case.opset), lambda case: case.opset):
        group = list(group)
        for start in range(0, len(group), _CASES_IN_A_MODULE):
            yield from _findings(group[start : start + _CASES_IN_A_MODULE])


def _findings(cases):
    net, runs = Net(cases[0].opset), [cases, [case.other for case in cases]]
    for case in cases:
        net.nodes += case.nodes
        net.inputs += case.inputs
        net.initializers += case.initializers
    try:
        typical = {name: shape for case in cases for name, shape in _shapes(case.pick(case, case.other)).items()}
        with warnings.catch_warnings(action="ignore"):
            model = net.model(*(name for case in cases for name in case.expected))
            module = voxc.compile(model, typical_shapes=typical, algorithm="direct")
        results = [module.run({name: x for case in run for name, x in case.feeds.items()}) for run in runs]
    except Exception as error:
        if len(cases) == 1:
            yield cases[0], f"{type(error).__name__}: {error}"
            return
        named = [case for case in cases if case.prefix in str(error)][:1] or cases[: len(cases) // 2]
        yield from _findings(named)
        yield from _findings([case for case in cases if case not in named])
        return
    for run, result in zip(runs, results):
        for case in run:
            if problems := [problem for name in case.expected if (problem := difference(case, name, result[name]))]:
                yield case, problems[0]
