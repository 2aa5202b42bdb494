"""How many threads a call takes and where they run, beside an OpenMP runtime that pins the caller."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from c_kernels import network
from command_line import voxc

import voxc_runtime
from voxc_runtime._system import host as _host

ALL = sorted(os.sched_getaffinity(0))
OLD_MODULE = Path(__file__).parents[1] / "releases/80f661a/unet.voxc"
on_two_cores = pytest.mark.skipif(len(ALL) < 2, reason="hardware: needs two cores")

# Each is what the process may use, OpenMP's settings, and where the workers should run.
BINDINGS = [
    (ALL, {"OMP_PROC_BIND": "true"}, ALL),
    (ALL, {"OMP_PLACES": "threads"}, ALL),
    (ALL, {"GOMP_CPU_AFFINITY": " ".join(map(str, ALL[::-1]))}, ALL),
    (ALL[-1:], {"OMP_PROC_BIND": "true"}, ALL[-1:]),
    (ALL[:1], {"GOMP_CPU_AFFINITY": " ".join(map(str, ALL))}, ALL[:1]),
]

IN_PYTHON = """
import ctypes, json, os, pathlib, sys, numpy, voxc_runtime
ctypes.CDLL("libgomp.so.1")  # as `import torch` does
exec(sys.argv[2])
pinned = os.sched_getaffinity(0)
module = voxc_runtime.load(sys.argv[1])
count, module.threads = module.threads, 3
module(numpy.zeros(module.inputs[0].shape))
assert len(pinned) == 1 and os.sched_getaffinity(0) == pinned
tasks = pathlib.Path("/proc/self/task").iterdir()
workers = [int(own.name) for own in tasks if (own / "comm").read_text() == "voxc\\n"]
print(json.dumps([count, [sorted(os.sched_getaffinity(worker)) for worker in workers]]))
"""

IN_C = """
#include <omp.h>
#include <stdlib.h>
#include "voxc.h"
static int32_t nothing(void *closure, int64_t task, int32_t thread) { return 0; }
int main(void) {
    return !omp_get_num_places() || voxc_pool_launch(0, 3, nothing, 0, 3) ||
           system("grep -he Name -e Cpus_allowed: /proc/$PPID/task/*/status");
}
"""


def printed(command, processors, settings):
    inherited = {name: value for name, value in os.environ.items() if not re.match("G?OMP_|KMP_", name)}
    taskset = ["taskset", "-c", ",".join(map(str, processors))]
    return subprocess.check_output([*taskset, *command], env=inherited | settings, text=True)


def in_python(module, processors, settings, then=""):
    return json.loads(printed([sys.executable, "-c", IN_PYTHON, module, then], processors, settings))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("threads")
    network()[0].save(folder / "m.voxc")
    voxc("export", folder / "m.voxc", folder)
    (folder / "program.c").write_text(IN_C)
    subprocess.run(
        ["cc", "-fopenmp", "program.c", "pool.so", "-Wl,-rpath,$ORIGIN", "-o", "program"], cwd=folder, check=True
    )
    return folder


@on_two_cores
@pytest.mark.parametrize(("processors", "settings", "expected"), BINDINGS)
def test_workers_leave_the_pinned_callers_core(folder, processors, settings, expected):
    count = min([len(expected), *_host._cpu_quotas()])
    assert in_python(folder / "m.voxc", processors, settings) == [count, [expected] * 2]
    masks = re.findall(r"Name:\tvoxc\nCpus_allowed:\t(\S+)", printed([folder / "program"], processors, settings))
    assert [int(mask.replace(",", ""), 16) for mask in masks] == [sum(1 << number for number in expected)] * 2


@on_two_cores
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="hardware: the stored module is for x86-64")
def test_so_do_an_older_modules():
    assert in_python(OLD_MODULE, ALL, {"OMP_PROC_BIND": "true"})[1] == [ALL] * 2


@on_two_cores
def test_the_programs_own_affinity_is_obeyed(folder):
    then = f"os.sched_setaffinity(0, {ALL[-1:]})"
    assert in_python(folder / "m.voxc", ALL, {"OMP_PROC_BIND": "true"}, then) == [1, [ALL[-1:]] * 2]


OTHER_THREADS = """
import ctypes, json, os, sys, threading, numpy, voxc, voxc_runtime
from voxc.autotune import session
from voxc_runtime._scans.blend import sharing
ctypes.CDLL("libgomp.so.1")
pinned, seen, start = os.sched_getaffinity(0), [], threading.Thread.start
threading.Thread.start = lambda self: seen.append(sorted(os.sched_getaffinity(0))) or start(self)
session.tune = lambda *_, **__: threading.Thread().start()
with sharing(2) as share:
    share(int, 2)
voxc.compile(sys.argv[1])
voxc.ops.relu(numpy.zeros(77, "float32"))
voxc.tune(sys.argv[1], "unused.jsonl")
assert len(pinned) == 1 and os.sched_getaffinity(0) == pinned
print(json.dumps(seen))
"""


@on_two_cores
def test_so_do_the_threads_that_blend_compile_and_tune(tmp_path):
    (tmp_path / "op.toml").write_text('operator = "relu"\ninput = [4]\n')
    command = [sys.executable, "-c", OTHER_THREADS, tmp_path / "op.toml"]
    settings = {"OMP_PROC_BIND": "true", "VOXC_CACHE_DIR": str(tmp_path)}
    assert json.loads(printed(command, ALL, settings)) == [ALL] * 4


@pytest.mark.parametrize(
    ("asked", "expected"), [("3", 3), (" 4,2 ", 4), ("64", 16), ("", 16), ("0", 16), ("-2", 16), ("many", 16)]
)
def test_omp_num_threads_lowers_only_the_default(folder, asked, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(_host, "_cpu_quotas", list)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert voxc_runtime.load(folder / "m.voxc").threads == expected
    assert voxc_runtime.load(folder / "m.voxc", threads=5).threads == 5
