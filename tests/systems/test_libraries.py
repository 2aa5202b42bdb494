"""What each system's libraries show and need, and the code for macOS that Linux can run too."""

import ctypes
import hashlib
import os
import platform
import re
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from c_kernels import TARGET, network, whole_numbers
from system_cases import dump, every_function

import voxc
from voxc.export import link, tools
from voxc.export.entry import EXPORTS
from voxc.systems import choose_targets
from voxc_runtime import Module, VoxcError
from voxc_runtime._files import Contents
from voxc_runtime._system import library

X = whole_numbers(0)


def libraries(target, system):
    contents = voxc.compile(every_function()[0], target, system=system)._contents
    (variant,) = contents.manifest["variants"]
    return [(contents.read(variant["library"]), EXPORTS), (contents.read(variant["pool"]), link.POOL_EXPORTS)]


@pytest.mark.parametrize("target", ["x86-avx2", "arm64"])
def test_linux_needs_no_more_than_glibc_2_17_and_no_compiler(target, monkeypatch):
    with monkeypatch.context() as bare:
        bare.setenv("PATH", "")
        built = libraries(target, "linux")
    for code, exports in built:
        text = dump(code, "--private-headers", "--dynamic-syms")
        assert set(re.findall(r"^\w{16} g .* (\w+)$", text, re.MULTILINE)) == set(exports)
        assert set(re.findall(r"NEEDED +(\S+)", text)) <= {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0"}
        assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", text)) <= 17


def test_a_macos_library_shows_its_interface_needs_libsystem_and_is_signed():
    for code, exports in libraries("arm64", "macos"):
        headers = dump(code, "--macho", "--private-headers")
        assert re.search(r"ARM64 .* DYLIB .*NOUNDEFS .*TWOLEVEL", headers) and re.search(r"minos 11\.0\n", headers)
        shown = re.findall(r"^0x\w+ +_(\w+)", dump(code, "--macho", "--exports-trie"), re.MULTILINE)
        assert set(shown) == {*exports, "_mh_dylib_header", "__dso_handle"}
        assert re.findall(r"cmd LC_\w*LOAD\w*DYLIB\n.*\n +name (\S+)", headers) == ["/usr/lib/libSystem.B.dylib"]
        bound = re.findall(r"^__DATA.* (\S+) +\S+$", dump(code, "--macho", "--bind", "--lazy-bind"), re.MULTILINE)
        assert set(bound) == {"libSystem"}

        # Apple silicon runs no page whose hash is not in the signature's code directory.
        start = int(re.findall(r"LC_CODE_SIGNATURE\n.*\n +dataoff (\d+)", headers)[0])
        magic, _, _, slot, offset = struct.unpack_from(">5I", code, start)
        directory = code[start + offset :]
        kind, _, _, flags, hashes, _, _, count, limit, _, algorithm, _, page = struct.unpack_from(">9I4B", directory)
        assert (magic, slot, kind, flags & 2, algorithm, limit) == (0xFADE0CC0, 0, 0xFADE0C02, 2, 2, start)
        pages = [code[first : min(first + (1 << page), limit)] for first in range(0, limit, 1 << page)]
        assert directory[hashes : hashes + 32 * count] == b"".join(hashlib.sha256(each).digest() for each in pages)


@pytest.mark.parametrize(
    ("system", "options", "pattern"),
    [
        ("linux", ["--private-headers"], r"SONAME +(.+)"),
        ("windows", ["--private-headers"], r"Export Table:\n DLL name: (.+)"),
        ("macos", ["--macho", "--dylib-id"], r"@rpath/(.+)"),
    ],
)
def test_each_library_knows_the_name_of_its_file(system, options, pattern):
    targets = {"linux": ["x86-avx2", "arm64"], "windows": "x86-avx2", "macos": "arm64"}[system]
    contents = voxc.compile_op("relu", (8,), target=targets, system=system)._contents
    for name in contents.manifest["files"].keys() - {"weights.bin"}:
        assert re.findall(pattern, dump(contents.read(name), *options)) == [name]


@pytest.mark.parametrize(("release", "takes_zig"), [("", True), ("13.6", False), ("14.7.1", False), ("15.0", True)])
def test_a_mac_that_cannot_run_zig_links_with_its_own_compiler(release, takes_zig, monkeypatch):
    monkeypatch.setattr(platform, "mac_ver", lambda: (release, ("", "", ""), "arm64"))
    assert tools.takes_zig(None, *choose_targets("arm64", "macos")) == takes_zig
    if not takes_zig:
        with pytest.raises(VoxcError, match="needs macOS 15"):
            tools.check_compilers(None, choose_targets("x86-avx2", "windows"))


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="hardware: other processors have an instruction for it")
def test_a_double_becomes_a_half_in_one_rounding():
    source = "void narrow(const double *x, _Float16 *y, int count) { while (count--) y[count] = x[count]; }"
    code = library.Library(link.link_library([], source, TARGET, exports=["narrow"]), "a test")
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = np.append((halves[:-2] + halves[1:-1]) / 2, 65520)
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [5e-324, 1e-40, 1e300]])
    x = np.concatenate([x, -x, [np.nan]])
    y = np.empty(x.shape, np.float16)
    code.symbols["narrow"](ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(y.ctypes.data), len(x))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(y.view(np.uint16), x.astype(np.float16).view(np.uint16))


@pytest.fixture
def portable(monkeypatch, tmp_path):
    """A module with the pool of macOS, which is loaded as on macOS."""
    monkeypatch.setattr(library, "_has_files_in_memory", lambda: False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    contents = network()[0]._contents
    source = "#define VOXC_PORTABLE\n" + link.support_source("pool.c")
    pool = link.link_library([], source, TARGET, exports=link.POOL_EXPORTS)
    assert b"pthread_cond_wait" in pool and b"syscall" not in pool
    files = {name: contents.read(name) for name in contents.manifest["files"]} | {"pool.so": pool}
    return Module(Contents.in_memory(contents.manifest, files), threads=4)


def test_the_portable_pool_and_loader_serve_several_callers(portable, tmp_path):
    expected = network()[1](X).tobytes()

    def call(number):
        if number % 8 == 0:  # long enough for the workers to fall asleep
            library.c_library().usleep(1000)
        return portable(X).tobytes()

    with ThreadPoolExecutor(3) as callers:
        assert set(callers.map(call, range(600))) == {expected}
    with open("/proc/self/maps") as mappings:
        assert f"{tmp_path}/voxc-library-" in mappings.read()
    assert not os.listdir(tmp_path)


def test_the_portable_pool_works_after_a_fork(portable, tmp_path):
    portable.save(tmp_path / "m.voxc")
    script = """
import numpy, os, sys, voxc_runtime
module = voxc_runtime.load(sys.argv[1], 4)
x = numpy.ones(module.inputs[0].shape)
expected, child = module(x), os.fork()
assert (module(x) == expected).all() and len(os.listdir("/proc/self/task")) >= 4
assert not child or os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.voxc"], check=True, timeout=60)


def test_the_portable_loader_names_its_folder_and_leaves_nothing(portable, tmp_path):
    with pytest.raises(VoxcError, match=f"cannot load the code of x.*{tmp_path}.*TMPDIR"):
        library.Library(b"no library", "x")
    assert not os.listdir(tmp_path)


def test_linux_loads_no_code_from_the_temporary_folder(tmp_path, monkeypatch):
    """So it may forbid execution."""
    module, formula = network()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    np.testing.assert_array_equal(module(X), formula(X))
