"""Windows, under Wine: the bits of Linux, the C example, the pool on many processors, and the commands."""

import re
import shutil
import subprocess
from pathlib import Path

import nibabel
import numpy as np
import onnx
import pytest
import scan_files
import small_networks
import wine
from models import Net, assert_close
from system_cases import dump, every_function

import voxc
import voxc_runtime
from benchmarks import nnunet_folders
from voxc.export import windows
from voxc.export.entry import EXPORTS
from voxc.export.for_c import export_module
from voxc.target import load_target, runs_here

pytestmark = pytest.mark.skipif(not runs_here(load_target("x86-avx2")), reason="hardware: needs AVX2")
BOTH = {"target": "x86-avx2", "system": ["linux", "windows"]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    wine.require()
    (folder := tmp_path / "données 测试").mkdir()
    monkeypatch.chdir(folder)


@pytest.fixture(scope="module")
def unet():
    model, x, _ = small_networks.unet()
    module = voxc.compile(model, **BOTH)
    return module, x, module(x)


def python(script, site):
    """With this checkout installed in `site`, as a wheel would lay it out."""
    for source in ("compiler", "targets", "autotune_logs", "runtime/voxc_runtime"):
        place = {"compiler": "voxc", "runtime/voxc_runtime": "voxc_runtime"}.get(source, f"voxc/{source}")
        shutil.copytree(wine.ROOT / source, site / place, ignore=shutil.ignore_patterns("__pycache__"))
    (site / "voxc-0.dist-info").mkdir()
    (site / "voxc-0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: voxc\nVersion: 0\n")
    (temporary := site / "tëmp 测").mkdir()
    Path("script.py").write_text(f"import os\nos.environ['TMPDIR'] = {f'Z:{temporary}'!r}\n{script}", encoding="utf-8")
    wine.run(wine.PYTHON / "python.exe", "script.py", PYTHONPATH=f"Z:{site}", VOXC_CACHE_DIR=f"Z:{site}/cäche 测")


def test_a_dll_shows_its_interface_and_may_call_only_what_windows_has(unet):
    def shown(code):
        table = dump(code, "--private-headers").partition("Export Table")[2]
        return set(re.findall(r"^ +\d+ +(?:0x\w+ +)?(\w+)", table, re.MULTILINE)) - {"0"}

    assert shown(unet[0]._contents.read("model.dll")) == set(EXPORTS)
    for name, functions in windows.IMPORTS.items():
        if name != "kernel32.dll":  # the others come with Python, as Microsoft built them
            assert set(functions) <= shown((wine.PYTHON / name).read_bytes())


RUNTIME = """
import ctypes, gc, glob, numpy, pickle, tempfile, voxc_runtime
from voxc_runtime._system import host
x = numpy.load("x.npy")
numpy.save("y.npy", [voxc_runtime.load("m.voxc", threads)(x) for threads in (1, 4)])
numpy.savez("f.npz", *voxc_runtime.load("f.voxc")(*numpy.load("inputs.npz").values()))
open("features.txt", "w").write(" ".join(host.cpu_features()))

module, whole = voxc_runtime.load("m.voxc"), open("m.voxc", "rb").read()
module.save("m.voxc")
os.remove("m.voxc")
pickle.loads(pickle.dumps(module)).save("copy.voxc")
assert open("copy.voxc", "rb").read() == whole
with open("copy.voxc", "rb"):
    try:
        module.save("copy.voxc")
    except voxc_runtime.VoxcError as error:
        open("refusal.txt", "w").write(ascii(error))
del module
gc.collect()
assert len(os.listdir(tempfile.gettempdir())) == 1, "only the pool stays"

own = ctypes.c_void_p(-1)
assert ctypes.windll.kernel32.SetProcessAffinityMask(own, ctypes.c_size_t(1)) and host.default_threads() == 1
"""


def test_the_runtime_gives_the_bits_of_linux_and_lets_go_of_its_files(unet, tmp_path):
    (module, x, y), (model, feeds) = unet, every_function()
    functions = voxc.compile(model, **BOTH)
    module.save("m.voxc"), functions.save("f.voxc"), np.save("x.npy", x), np.savez("inputs.npz", **feeds)
    python(RUNTIME, tmp_path / "site")
    assert [each.tobytes() for each in np.load("y.npy")] == [y.tobytes()] * 2
    for actual, expected in zip(np.load("f.npz").values(), functions(*feeds.values()), strict=True):
        assert_close(actual, expected, 4 * np.finfo(expected.dtype).eps)  # each system has its own sine
    wide = load_target("x86-avx512")
    assert set(Path("features.txt").read_text().split()).issuperset(wide.features) == runs_here(wide)
    assert "close any program" in Path("refusal.txt").read_text()
    assert not list(Path().glob(".voxc-*"))


def test_the_c_example_gives_the_bits_of_linux(unet):
    module, x, y = unet
    module.save("m.voxc")
    export_module(Path("m.voxc"), Path("exporté 1"))
    flags = ["-Wall", "-Wextra", "-Werror", "-Iexporté 1"]
    subprocess.run([wine.MINGW, *flags, wine.ROOT / "examples/run_module.c", "-o", "main.exe"], check=True)
    for threads in ("1", "4"):
        assert wine.run("main.exe", "exporté 1", threads, feed=x.tobytes()).stdout == y.tobytes()


NAMED = r"""
#include "unet.h"
#include <fcntl.h>
#include <io.h>

int main(void) {
    VoxcWorkspace workspace = {NULL, 0};
    VoxcModel *model = unet_open("exporté 1", 2, NULL);
    DLTensor x = model->description->inputs[0], y = model->description->outputs[0];
    x.data = voxc_allocate(voxc_tensor_bytes(&x)), y.data = voxc_allocate(voxc_tensor_bytes(&y));
    _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
    fread(x.data, 1, voxc_tensor_bytes(&x), stdin);
    return !unet_run(model, &x, &y, &workspace, NULL) || !fwrite(y.data, 1, voxc_tensor_bytes(&y), stdout);
}
"""


def test_a_named_export_gives_the_bits_of_linux(unet):
    module, x, y = unet
    module.save("m.voxc")
    export_module(Path("m.voxc"), Path("exporté 1"), "unet")
    Path("main.c").write_text(NAMED)
    subprocess.run([wine.MINGW, "-Wall", "-Wextra", "-Werror", "-Iexporté 1", "main.c", "-o", "main.exe"], check=True)
    assert wine.run("main.exe", feed=x.tobytes()).stdout == y.tobytes()


GROUPS = """
#include <stdio.h>
#include <windows.h>
static const DWORD sizes[] = {64, 2, 40};
static DWORD_PTR mask = 255;
#define GetActiveProcessorGroupCount() 3
#define GetActiveProcessorCount(group) ((group) == ALL_PROCESSOR_GROUPS ? 106 : sizes[(group) % 3])
#define GetProcessAffinityMask(process, own, whole) (*(own) = mask, *(whole) = 255, 1)
#define GetThreadGroupAffinity(thread, affinity) ((affinity)->Group = 2, 1)
static void report(HANDLE thread, const GROUP_AFFINITY *own, void *old) { printf("%d:%llx ", own->Group, own->Mask); }
#define SetThreadGroupAffinity report
#include "pool.c"
static int32_t nothing(void *closure, int64_t task, int32_t thread) { return 0; }
int main(void) {
    voxc_pool_launch(NULL, 106, nothing, NULL, 106);
    mask = 3;
    return voxc_pool_launch(NULL, 110, nothing, NULL, 110);
}
"""


def test_workers_fill_every_group_of_processors_unless_the_process_is_confined():
    Path("groups.c").write_text(GROUPS)
    subprocess.run([wine.MINGW, "-I", wine.ROOT / "targets", "groups.c", "-lsynchronization"], check=True)
    places = wine.run("a.exe").stdout.decode().split()
    masks = {f"0:{(1 << 64) - 1:x}": 64, "1:3": 2, f"2:{(1 << 40) - 1:x}": 39}  # the caller is the fortieth
    assert {place: places.count(place) for place in places} == masks
    assert [place[0] for place in places[:5]] == ["0", "1", "2", "0", "1"]


COMMANDS = """
import sys
from voxc.cli import main
assert sys.stdout.encoding == "cp1252"
for line in '''
    compile ü测.onnx -o ü测.voxc
    run ü测.voxc -i x.npy -o ÿ测.npy
    verify ü测.voxc ü测.onnx
    inspect ü测.voxc
    export ü测.voxc ë测
    segment nnunet.voxc -i scans/case_0000.nii.gz -o l测.nii.gz --report r测.csv
    segment nnunet.voxc -i é测.nrrd -o l测.nrrd
    segment nnunet.voxc -i é测.mha -o l测.mha
    segment nnunet.voxc -i é测 -o l测.nii
    segment nnunet.voxc -i é测.mha -o öut/ --scores
    segment nnunet.voxc -i é测.mha -o öut/
    segment nnunet.voxc -i é测.mha -o öut/ --report r测.csv
'''.strip().splitlines():
    sys.argv = ["voxc", *line.split()]
    try:
        main()
    except SystemExit as ending:
        assert not ending.code, ascii(line)
"""


def test_the_compiler_and_the_commands_work(tmp_path):
    net = Net()
    model, x = net.model(net.Relu(net.conv(net.input((1, 2, 4, 6, 8)), 4, kernel=1))), net.feeds["x"]
    onnx.save(model, "ü测.onnx"), np.save("x.npy", x)
    trained = nnunet_folders.write_model(Path("trained"), patch=(8, 8, 8), features=(8, 8))
    voxc.compile(trained, orient="LPS", **BOTH).save("nnunet.voxc")
    nnunet_folders.write_scan(Path("scans"), shape=(14, 12, 8))
    scan_files.save_nrrd("é测.nrrd"), scan_files.save_mha("é测.mha"), scan_files.save_dicom("é测")
    python(COMMANDS, tmp_path / "site")
    assert np.load("ÿ测.npy").tobytes() == voxc.compile(model)(x).tobytes()
    assert Path("ë测/model.dll").exists()
    for scan, labels in re.findall(r"-i (\S+) -o (l\S+)", COMMANDS):
        voxc_runtime.segment("nnunet.voxc", scan, f"linux-{labels}")
        np.testing.assert_array_equal(*(scan_files.read_back(name)[0] for name in (labels, f"linux-{labels}")))
    assert Path("öut/é测.mha").read_bytes() == Path("l测.mha").read_bytes()
    assert len(np.unique(nibabel.load("l测.nii.gz").dataobj)) > 1
