"""Counts what each kernel of a module for a GPU does, on the emulator."""

import json
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from cuda_cases import EMULATOR, GPU, emulated

from benchmarks.graphs import build_module


@dataclass(frozen=True)
class Counts:
    """Requests are counted once for each warp. A conflict is one more turn that shared memory needs for a request."""

    mmas: int
    ldmatrices: int
    ldmatrix_conflicts: int
    copies: int  # asynchronous ones
    copy_conflicts: int
    shared_loads: int
    load_conflicts: int
    shared_stores: int
    store_conflicts: int
    conflicts_between_mmas: int  # of every kind, after a warp's first MMA and before its last: the inner loops' share
    global_loads: int  # with the copies that read anything
    sectors_read: int  # of 32 bytes, for each request
    global_stores: int
    sectors_written: int

    @property
    def conflicts(self):
        return self.ldmatrix_conflicts + self.copy_conflicts + self.load_conflicts + self.store_conflicts


def counting():
    """While it lasts, modules for a GPU are built for the emulator, and so that `count_module` can run them."""
    return emulated(CUDACXX=EMULATOR.with_name("nvcc-counting"))


def count_module(module, inputs):
    """The results of one run, and the counts by each stage's symbol, in order. Launches of one stage add up."""
    module._load()  # the kernels that pack the weights are no part of a run
    with tempfile.TemporaryDirectory() as folder:
        library, report = Path(folder, "model.so"), Path(folder, "counts.jsonl")
        library.write_bytes(module._contents.read("model.so"))
        symbols = subprocess.check_output(["nm", "--demangle", library], text=True)
        assert "emulated_with_branches" in symbols, "build the module inside `with counting()`"
        with emulated(EMULATED_COUNTS=report):
            results = module.run({spec.name: x for spec, x in zip(module.inputs, inputs, strict=True)})
        launches = [json.loads(line) for line in report.read_text().splitlines()]
    names = {int(offset, 16): name for offset, name in re.findall(r"^(\w+) t (\w+)_kernel\(", symbols, re.MULTILINE)}
    totals = defaultdict(Counter)
    for launch in launches:
        totals[names[launch.pop("kernel")]].update(launch)
    return list(results.values()), {name: Counts(**total) for name, total in totals.items()}


def run_counted(program, inputs, target=GPU):
    """As `run_emulated`, but it gives the counts too."""
    with counting():
        module = build_module(program, target)
    return count_module(module, inputs)
