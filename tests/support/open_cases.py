"""Opens the sizes of a `Builder`'s graph, and checks one program at several of them against PyTorch in float64."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from cases import ACTIVATIONS, LIMITS, OPERANDS, assert_close, convolve, pool
from cuda_cases import emulated
from guarded import run_guarded

from benchmarks.graphs import build_module, kernels_of, lower
from voxc.ir.graph import Tensor
from voxc.ir.operators import Concat, Convolution, Norm, Pooling, WeightGradient
from voxc.ir.sizes import OpenSizes, Requirement, at_sizes, is_open, named, typical
from voxc.target import CudaTarget

# On the emulator, larger tensors take the kernels with 64-bit indices.
_NARROW_BELOW = 20_000


def opened(graph, names="N-DHW"):
    """The first input's axes get these names. Any other input takes the shape that its reader needs."""
    first = next(iter(graph.inputs.values()))
    sizes = {name: named(name, size) for name, size in zip(names, first.shape) if name != "-"}
    new = {first: Tensor(tuple(sizes.get(name, size) for name, size in zip(names, first.shape)), first.dtype)}
    nodes, requirements = [], []
    for node in graph.nodes:
        operator, shape = node.operator, new[node.inputs[0]].shape
        result = shape
        if isinstance(operator, WeightGradient):
            operator = WeightGradient(replace(operator.convolution, batch=shape[0], volume=shape[2:]))
            shape, result = operator.convolution.output_shape, node.outputs[0].shape
        elif isinstance(operator, Convolution | Pooling):
            operator = replace(operator, batch=shape[0], volume=shape[2:])
            result = operator.output_shape
            if getattr(operator, "padding_mode", "zeros") != "zeros":
                axes = zip(operator.volume, operator.before, operator.after)
                requirements += [Requirement(size - max(ends), "positive") for size, *ends in axes]
        elif isinstance(operator, Concat):
            result = (shape[0], node.outputs[0].shape[1], *shape[2:])
        for tensor in node.inputs:
            new.setdefault(tensor, tensor if tensor.data is not None else Tensor(shape, tensor.dtype))
        new[node.outputs[0]] = Tensor(result, node.outputs[0].dtype)
        nodes.append(
            replace(node, operator=operator, inputs=list(map(new.get, node.inputs)), outputs=[new[node.outputs[0]]])
        )
    inputs, outputs = ({name: new[own] for name, own in ports.items()} for ports in (graph.inputs, graph.outputs))
    return replace(graph, inputs=inputs, outputs=outputs, nodes=nodes, sizes=OpenSizes(sizes, tuple(requirements)))


def _wide(array):
    return torch.from_numpy(array.astype(np.float64))


def reference(graph, inputs, sizes):
    values = {tensor: _wide(own) for tensor, own in zip(graph.inputs.values(), inputs)}
    for node in graph.nodes:
        x, *rest = (values[own] if own.data is None else _wide(own.data) for own in node.inputs)
        operator = at_sizes(node.operator, sizes)
        if isinstance(operator, Convolution):
            y = convolve(operator, x, *rest)
        elif isinstance(operator, WeightGradient):
            w = torch.zeros(node.outputs[0].shape, dtype=torch.float64, requires_grad=True)
            (y,) = torch.autograd.grad(convolve(operator.convolution, x, w), w, *rest)
        elif isinstance(operator, Pooling):
            y = pool(operator, x)
        elif isinstance(operator, Concat):
            y = torch.cat([x, *rest], 1)
        elif isinstance(operator, Norm):
            y = (x - x.mean((2, 3, 4), True)) / (x.var((2, 3, 4), correction=0, keepdim=True) + operator.epsilon).sqrt()
            y = y * rest[0].view(-1, 1, 1, 1) + rest[1].view(-1, 1, 1, 1)
        else:
            y = OPERANDS[node.function](x, *rest) if rest else ACTIVATIONS[operator](x)
        values[node.outputs[0]] = y
    return [values[tensor] for tensor in graph.outputs.values()]


def drawn_sizes(b, program, most):
    """The typical ones, the least that work, and others up to `most`."""

    def work(sizes):
        return all(requirement.holds(sizes) for requirement in program.sizes.requirements)

    usual = least = {name: typical(size) for name, size in program.sizes.names.items()}
    for name in usual:
        least = next(own for size in range(1, usual[name] + 1) if work(own := least | {name: size}))
    others = (
        {name: int(b.random.integers(least[name], max(most[name], least[name]) + 1)) for name in usual}
        for _ in range(4)
    )
    return [usual, least, *filter(work, others)]


def runner(program, target):
    """A function of the inputs, of whether the protected pages lie before the arrays, and of the sizes."""
    if not isinstance(target, CudaTarget):
        return partial(run_guarded, program, target)
    # A module's inputs have a name on each open axis.
    others = {str(size): size for port in program.inputs for size in port.view.shape if is_open(size)}
    program = replace(program, sizes=replace(program.sizes, names={**others, **program.sizes.names}))
    with emulated(EMULATED_FLAGS=f"-DVOXC_NARROW_BELOW={_NARROW_BELOW}"):
        module = build_module(program, target)

    def run(inputs, at_start, _):
        with emulated(EMULATED_FENCE_BEFORE=int(at_start)):
            return list(module.run({spec.name: x for spec, x in zip(module.inputs, inputs, strict=True)}).values())

    return run


def check_open(
    b, outputs, target, channels_last=(), template=None, most=(3, 9, 12, 23), names="N-DHW", mean=0, precision="float32"
):
    graph = opened(b.finished(outputs, channels_last), names)
    taken = (
        [own for own in kernels_of(graph, target, precision) if not template.refusal(own, target)] if template else []
    )
    forced = {kernel: b.random_knobs(template, typical(kernel), target) for kernel in taken}
    run = runner(program := lower(graph, target, forced=forced, precision=precision), target)
    has_norm = any(isinstance(node.operator, Norm) for node in graph.nodes)
    for number, sizes in enumerate(drawn_sizes(b, program, dict(zip("NDHW", most)))):
        inputs = [b.normal(at_sizes(tensor.shape, sizes), mean=mean) for tensor in graph.inputs.values()]
        results = run(inputs, number % 2 == 0, sizes)
        for actual, expected in zip(results, reference(graph, inputs, sizes), strict=True):
            # A norm of a few voxels is so ill-conditioned that no float32 result has a bound.
            if expected.isfinite().all() and not (has_norm and 1 < np.prod(expected.shape[2:]) < 8):
                assert_close(actual, expected, max(LIMITS[b.dtype], LIMITS[precision]))
    return program
