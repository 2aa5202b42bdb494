"""Modules of one operator."""

import base64
import json
from collections.abc import Callable

from voxc_runtime import Module
from voxc_runtime._toolchain import Contents, default_threads

from ..cache import cached
from ..ir.graph import Graph
from ..options import Options
from ..pipeline import compile_graph
from ..records.file import this_processor
from ..target import load_target


def cached_module(description: object, graph: Graph, algorithm: str = "auto") -> Module:
    """A module for this machine, through the cache on disk. A hit spares the time and memory of importing TVM."""
    options = Options(algorithm=algorithm)
    # The processor and the threads choose among the shipped records.
    key = (description, load_target("host"), this_processor(), default_threads())
    return stored_module(key, lambda: compile_graph(graph, options))


def stored_module(key: object, build: Callable[[], Module]) -> Module:
    def stored() -> bytes:
        contents = build()._contents
        files = {name: base64.b64encode(contents.read(name)).decode() for name in contents.manifest["files"]}
        return json.dumps([contents.manifest, files]).encode()

    manifest, files = json.loads(cached("module", repr(key), stored))
    return Module(Contents.in_memory(manifest, {name: base64.b64decode(text) for name, text in files.items()}))
