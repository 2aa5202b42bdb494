"""Compiles layers and networks into a folder, and describes each as a case for the runner."""

import dataclasses
import functools
import itertools
import json
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from voxc.ir.kernel import Kernel
from voxc.ir.layers import Templated
from voxc.ir.operators import TransposedConvolution
from voxc.records.codec import encode
from voxc.records.file import Record
from voxc.records.knobs import Space
from voxc.schedules.template import Template
from voxc.target import CudaTarget
from voxc_runtime._system.host import default_threads

from .. import networks
from ..graphs import build_module, kernels_of, lower
from ..layer_file import Layer
from .jobs import NETWORK, Case
from .models import exported
from .passes import PASSES, graph_of, side_by_side
from .subjects import repeat_weights

_DRAWS = 500  # from the whole space, and as many from beside the default
_TELLING_KNOBS = ("tile", "patches", "filters")  # with a template's first two, they make candidates differ


def network_cases(names: Sequence[str], target: CudaTarget, precisions: Sequence[str], folder: Path) -> Iterator[Case]:
    for name in names:
        network, x = networks.build(name)
        repeat_weights(network)
        torch.save(network, folder / f"{name}.pt")
        graph = exported(network, x)
        for precision in precisions:
            case = {"name": name, "group": "networks", "pass": NETWORK, "precision": precision}
            file = f"{name}-{precision}.voxc"
            build_module(lower(graph, target, precision=precision), target).save(folder / file)
            yield case | {"file": file, "network": f"{name}.pt", "shapes": {"x": tuple(x.shape)}, "records": []}


def layer_cases(
    layers: Sequence[Layer], target: CudaTarget, precisions: Sequence[str], count: int, folder: Path
) -> Iterator[Case]:
    """A module has `count` candidates for each kernel."""
    case_of = functools.partial(_layer_case, target=target, count=count, folder=folder)
    pool = ThreadPoolExecutor(default_threads())
    try:
        yield from pool.map(lambda job: case_of(*job), itertools.product(layers, PASSES, precisions))
    finally:
        pool.shutdown(cancel_futures=True)


@functools.cache
def candidates(kernel: Kernel, target: CudaTarget, count: int) -> list[Template]:
    """The default, the other templates' defaults, then knobs by estimate. In 16 bits, tensor cores have no rival."""
    space, rng = Space(kernel, target), random.Random(0)
    default = space.default
    if count == 1:
        return [default]

    def rank(template: Template) -> tuple[int, float]:
        return -template.precedence(kernel, target), template.cycles(kernel, target)

    rivals = [each for each in space.defaults if not kernel.precision or rank(each)[0] <= rank(default)[0]]
    drawn = dict.fromkeys([*space.sample(_DRAWS, rng), *(space.mutate(default, rng) for _ in range(_DRAWS))])
    kinds: dict[object, Template] = {}
    for each in rivals + sorted((each for each in drawn if each.cycles(kernel, target)), key=rank):
        knobs = each.knobs
        kinds.setdefault((each.name, *list(knobs.values())[:2], *map(knobs.get, _TELLING_KNOBS)), each)
    return list(kinds.values())[:count]


def _layer_case(layer: Layer, which: str, precision: str, target: CudaTarget, count: int, folder: Path) -> Case:
    operator, graph = layer.operator, graph_of(layer.operator, which, target, precision)
    drawn = {kernel: candidates(kernel, target, count) for kernel in kernels_of(graph, target)}
    choices = [{kernel: found[number % len(found)] for kernel, found in drawn.items()} for number in range(count)]
    programs = [lower(graph, target, forced=choice) for choice in choices]
    file = f"{layer.name}-{which}-{precision}.voxc".replace("/", "-")
    build_module(side_by_side(programs), target).save(folder / file)

    def record(kernel: Templated, template: Template) -> Any:
        """All but the processor and the time."""
        knobs = {name: encode(value) for name, value in template.knobs.items()}
        is_default = template == drawn[kernel][0]
        return json.loads(Record(target.name, "", 1, template.name, knobs, kernel, default=is_default).line())

    return {
        "name": layer.name,
        "group": layer.group,
        "pass": which,
        "precision": precision,
        "file": file,
        "operator": dataclasses.asdict(operator),
        "transposed": isinstance(operator, TransposedConvolution),
        "shapes": {"x": operator.input_shape, "w": operator.weight_shape, "dy": operator.output_shape},
        "records": [[record(*chosen) for chosen in choice.items()] for choice in choices],
    }
