"""Modules of one operator."""

import base64
import json
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from voxc_runtime import Module
from voxc_runtime._toolchain import Contents, card_of, default_threads

from ..cache import cached
from ..export.cuda import cuda_version
from ..export.tools import find_nvcc
from ..ir.graph import Graph
from ..options import Options
from ..pipeline import compile_graph
from ..records.file import this_processor
from ..target import gpu_target, load_target


class Settings(NamedTuple):
    """All that such a module depends on, beside its graph."""

    algorithm: str = "auto"
    gpu: int | None = None  # None for the processor
    precision: str = "float32"


USUAL = Settings()


def cached_module(description: object, graph: Graph, settings: Settings = USUAL) -> Module:
    """A module for this machine, through the cache on disk. A hit spares the time and memory of importing TVM."""
    options = Options(algorithm=settings.algorithm, precision=settings.precision)
    if settings.gpu is None:
        if any(tensor.dtype == "bfloat16" for tensor in graph.outputs.values()):  # any product's factors are so too
            options = replace(options, precision="bfloat16")
        # The processor and the threads choose among the shipped records.
        key = (description, load_target("host"), this_processor(), default_threads())
        return stored_module(key, lambda: compile_graph(graph, options))
    options = replace(options, target=gpu_target(card_of(settings.gpu)))
    module = stored_module(
        (description, options.target, find_nvcc(), cuda_version()), lambda: compile_graph(graph, options)
    )
    return module._on_gpu(settings.gpu)


def stored_module(key: object, build: Callable[[], Module]) -> Module:
    def stored() -> bytes:
        contents = build()._contents
        files = {name: base64.b64encode(contents.read(name)).decode() for name in contents.manifest["files"]}
        return json.dumps([contents.manifest, files]).encode()

    manifest, files = json.loads(cached("module", repr(key), stored))
    return Module(Contents.in_memory(manifest, {name: base64.b64decode(text) for name, text in files.items()}))
