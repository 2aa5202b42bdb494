"""Puts the libraries, the weights and the manifest together."""

import dataclasses
import importlib.metadata
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from voxc_runtime import Module, VoxcError
from voxc_runtime._toolchain import DTYPES, Contents, Offloading, PortEntry, Recipe, VariantEntry, check_unpacked_size

from ..ir.program import Port, Program
from ..ir.sizes import OpenSizes, typical
from ..options import Options
from ..systems import KNOWN, system_for
from ..target import CudaTarget, Target, architecture_of
from .cuda import cuda_version, kernel_source, link_for_gpu, most_shared_bytes
from .entry import EXPORTS, INDEX_EXPORTS, OPEN_EXPORTS, entry_source
from .job import JOB_EXPORTS, describe_job, job_source
from .link import link_library, pool_library
from .memory import MemoryPlan, aligned, describe_plan, plan_variants
from .size_table import open_shape, reasons_of


class Variant(NamedTuple):
    program: Program
    target: Target
    options: Options = Options()
    facts: Offloading = {}  # more keys for the manifest
    bundled: Mapping[str, bytes] = {}  # shared libraries that the program calls, by name
    score_kinds: Mapping[str, str] = {}  # by the names of the outputs


def build_variants(variants: Sequence[Variant], recipe: Recipe | None = None) -> Module:
    """One network for several processors and systems. It loads no code, so none need be this one."""
    programs = [variant.program for variant in variants]
    ports, *others = map(_ports, programs)
    if any(other != ports for other in others):
        raise AssertionError("the variants of a module have different inputs or outputs")
    plans = plan_variants(programs)
    files, described, cc = {}, [], variants[0].options.cc
    for (program, target, options, facts, bundled, _), plan in zip(variants, plans):
        source = entry_source(program, plan)
        if program.job:
            source += job_source(program.job, isinstance(target, CudaTarget))
        options.write_dump("entry.c", source)
        options.write_dump("memory-plan.txt", partial(describe_plan, program, plan))
        library, pool = _library_names(target, [variant.target for variant in variants])
        entry: VariantEntry = {**_describe(program, target, plan, library, pool), "bundled": list(bundled), **facts}
        if isinstance(target, CudaTarget):
            options.write_dump("kernels.cu", kernel_source(_objects(program)))
            files[library] = link_for_gpu(_objects(program), source, target, cc)
            entry |= {"device": "cuda", "capability": target.capability, "features": []}
            entry |= {"shared_bytes": most_shared_bytes(_objects(program)), "cuda_version": cuda_version()}
        else:
            exports = (OPEN_EXPORTS if plan.open else EXPORTS) + INDEX_EXPORTS * bool(program.checks)
            exports += JOB_EXPORTS * bool(program.job)
            files[library] = link_library(_objects(program), source, target, cc, exports, library)
        if program.job:
            entry["job"] = describe_job(program.job)
        if program.precision:
            entry["precision"] = program.precision
        if program.checks:
            entry["index_checks"] = [check.reason for check in program.checks]
        if plan.open:
            entry["description_bytes"] = plan.open.description_bytes
            for kernel, words in zip(entry["kernels"], plan.open.table.kernel_words, strict=True):
                kernel["words"] = words
        files |= bundled
        files[pool] = pool_library(target, cc, pool)
        described.append(entry)
    check_unpacked_size(plans[0].weights_bytes + sum(map(len, files.values())), "the module")
    files["weights.bin"] = _weights(plans[0])
    manifest: dict[str, Any] = {"compiler_version": importlib.metadata.version("voxc"), **ports, "variants": described}
    manifest["score_kinds"] = dict(variants[0].score_kinds)
    if names := programs[0].sizes.names:
        usual = {name: typical(size) for name, size in names.items()}
        manifest["sizes"] = {"typical": usual, "reasons": reasons_of(programs)}
    return Module(Contents.in_memory(manifest | ({"recipe": recipe.to_json()} if recipe else {}), files))


def _library_names(target: Target, targets: Sequence[Target]) -> tuple[str, str]:
    """Of the model's and of the pool's, with no more in them than tells the variants apart."""
    system = system_for(target)
    beside, suffix = [each for each in targets if system_for(each) == system], KNOWN[system].suffix
    model = f"model-{target.name}" if len(beside) > 1 else "model"
    pool = f"pool-{architecture_of(target)}" if len(set(map(architecture_of, beside))) > 1 else "pool"
    return model + suffix, pool + suffix


def _describe(program: Program, target: Target, plan: MemoryPlan, library: str, pool: str) -> VariantEntry:
    return {
        "target": target.name,
        "system": system_for(target),
        "architecture": architecture_of(target),
        "device": "cpu",
        "features": target.features,
        "library": library,
        "pool": pool,
        "bundled": [],
        "weights": "weights.bin",
        "weights_bytes": plan.weights_bytes,
        "prepare_bytes": plan.prepare_bytes,
        "packed_bytes": plan.packed_bytes,
        "arena_bytes": plan.arena_bytes,
        "scratch_bytes": plan.scratch_bytes,
        "kernels": [dataclasses.asdict(typical(step.summary)) for step in program.run],
    }


def _ports(program: Program) -> dict[str, list[PortEntry]]:
    sides = {"inputs": program.inputs, "outputs": program.outputs}
    return {side: [_port(port, program.sizes) for port in ports] for side, ports in sides.items()}


def _port(port: Port, sizes: OpenSizes) -> PortEntry:
    view = typical(port.view)
    if view.dtype not in DTYPES:
        raise VoxcError(
            f"{port.name!r} is of type {view.dtype}, which a module cannot take or give; "
            f"export the model with one of {', '.join(DTYPES)} there"
        )
    entry: PortEntry = {"name": port.name, "shape": view.shape, "strides": view.strides, "dtype": view.dtype}
    if sizes:
        entry["open_shape"] = open_shape(port.view.shape, sizes)
    return entry


def _objects(program: Program) -> list[bytes]:
    """Each kernel once, however many steps call it."""
    codes = (step.code for step in program.prepare + program.run if step.code.stages)
    by_symbols = {tuple(stage.symbol for stage in code.stages): code.object_code for code in codes}
    return [
        *dict.fromkeys(by_symbols.values()),
        *(kernel.code for kernel in (program.job.kernels if program.job else ())),
    ]


def _weights(plan: MemoryPlan) -> bytes:
    pieces: list[bytes | memoryview] = []
    for buffer in plan.constants:
        assert buffer.data is not None
        if buffer.data.nbytes > buffer.size:
            raise AssertionError("a constant is larger than its buffer")
        pieces += [buffer.data.ravel().view(np.uint8).data, bytes(aligned(buffer.size) - buffer.data.nbytes)]
    return b"".join(pieces)
