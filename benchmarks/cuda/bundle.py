"""One file with all that a GPU machine needs besides NumPy and PyTorch: the runner, the runtime and the modules."""

import dataclasses
import functools
import io
import json
import lzma
import random
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import voxc_runtime
from voxc.ir.kernel import Kernel
from voxc.ir.layers import Templated
from voxc.ir.operators import TransposedConvolution
from voxc.records.codec import encode
from voxc.records.file import Record
from voxc.records.knobs import Space
from voxc.schedules.template import Template
from voxc.target import CudaTarget
from voxc_runtime._files import whole_file
from voxc_runtime._system.host import default_threads

from ..graphs import build_module, kernels_of, lower
from ..layer_file import Layer
from . import runner
from .passes import PASSES, graph_of, side_by_side

# Every module has a copy of the CUDA runtime, which a dictionary this large stores once.
_COMPRESSION = [{"id": lzma.FILTER_LZMA2, "preset": 2, "dict_size": 32 << 20}]


@functools.cache
def candidates(kernel: Kernel, target: CudaTarget) -> list[Template]:
    """Each template's default, then the others by estimate. No two in turn share their first two knobs."""
    space = Space(kernel, target)
    drawn = [each for each in space.sample(3000, random.Random(0)) if each.cycles(kernel, target)]
    kinds: dict[object, Template] = {}
    for each in space.defaults + sorted(drawn, key=lambda each: each.cycles(kernel, target)):
        knobs = each.knobs
        kinds.setdefault((each.name, *list(knobs.values())[:2], knobs.get("tile")), each)
    return list(kinds.values())


def write_bundle(
    layers: Sequence[Layer], target: CudaTarget, count: int, path: Path, say: Callable[[str], None]
) -> None:
    jobs, cases, packed = [(layer, which) for layer in layers for which in PASSES], [], io.BytesIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(default_threads()) as pool,
        lzma.open(packed, "wb", filters=_COMPRESSION) as stream,
        tarfile.open(fileobj=stream, mode="w|") as modules,
    ):
        for case in pool.map(lambda job: _build(job[0], job[1], target, count, Path(folder)), jobs):
            modules.add(Path(folder, case["file"]), case["file"])
            cases.append(case)
            say(f"{len(cases)} of {len(jobs)}: {case['name']} {case['pass']}")
    with whole_file(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as bundle:
        bundle.write(runner.__file__, "__main__.py")
        runtime = Path(voxc_runtime.__file__).parent
        for source in sorted(runtime.rglob("*.py")):
            bundle.write(source, source.relative_to(runtime.parent))
        bundle.writestr(runner.CASES, json.dumps(cases))
        bundle.writestr(runner.MODULES, packed.getvalue(), zipfile.ZIP_STORED)


def _build(layer: Layer, which: str, target: CudaTarget, count: int, folder: Path) -> dict[str, Any]:
    graph = graph_of(layer.operator, which, target)
    drawn = {kernel: candidates(kernel, target) for kernel in kernels_of(graph, target)}
    choices = [{kernel: own[number % len(own)] for kernel, own in drawn.items()} for number in range(count)]
    programs = [lower(graph, target, forced=choice) for choice in choices]
    file = f"{layer.name}-{which}.voxc".replace("/", "-")
    build_module(side_by_side(programs), target).save(folder / file)

    def record(kernel: Templated, template: Template) -> dict[str, Any]:
        """All but the processor and the time."""
        knobs = {name: encode(value) for name, value in template.knobs.items()}
        is_default = template == candidates(kernel, target)[0]
        entry: dict[str, Any] = json.loads(
            Record(target.name, "", 1, template.name, knobs, kernel, default=is_default).line()
        )
        return entry

    return {
        "name": layer.name,
        "group": layer.group,
        "pass": which,
        "file": file,
        "operator": dataclasses.asdict(layer.operator),
        "transposed": isinstance(layer.operator, TransposedConvolution),
        "shapes": {
            "x": layer.operator.input_shape,
            "w": layer.operator.weight_shape,
            "dy": layer.operator.output_shape,
        },
        "records": [[record(*chosen) for chosen in choice.items()] for choice in choices],
    }
