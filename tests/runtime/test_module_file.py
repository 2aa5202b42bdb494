"""Saving and loading modules, and files that are not what they should be."""

import dataclasses
import json
import os
import stat
import zipfile

import numpy as np
import pytest
from c_kernels import TARGET, copy_module, network, whole_numbers

from voxc.export.link import link_library
from voxc_runtime import Module, VoxcError, _native, load
from voxc_runtime._files import Contents, read_manifest, whole_file

X = whole_numbers(0)


@pytest.fixture
def saved(tmp_path):
    network()[0].save(tmp_path / "modèle 1.VOXC")
    return tmp_path / "modèle 1.VOXC"


@pytest.fixture
def no_code_is_loaded(monkeypatch):
    monkeypatch.setattr(_native, "Library", lambda *_: pytest.fail("code was loaded"))


def rezip(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            if data is not None:
                archive.writestr(name, data)


def with_variants(module, *changes, files=()):
    contents = module._contents
    variants = [contents.manifest["variants"][0] | change for change in changes]
    files = {name: contents.read(name) for name in contents.manifest["files"]} | dict(files)
    return Module(Contents.in_memory(contents.manifest | {"variants": variants}, files))


def test_a_saved_module_runs(saved):
    built, formula = network()
    module = load(saved, threads=3)
    np.testing.assert_array_equal(module(X), formula(X))
    assert (module.threads, module.inputs, module.outputs) == (3, built.inputs, built.outputs)
    assert module._manifest == built._manifest == read_manifest(saved)
    assert [kernel["name"] for kernel in module._manifest["kernels"]] == ["scale", "flip", "shift"]


def test_the_bytes_are_the_same_from_a_new_build_and_from_a_loaded_module(saved, tmp_path, monkeypatch):
    expected = saved.read_bytes()
    monkeypatch.setenv("VOXC_CACHE_DIR", str(tmp_path / "empty"))
    network()[0].save(tmp_path / "again.voxc")
    assert (tmp_path / "again.voxc").read_bytes() == expected
    module = load(saved)
    module.save(saved)
    assert saved.read_bytes() == expected
    saved.unlink()
    module.save(saved)
    assert saved.read_bytes() == expected


def test_overwriting_the_file_spoils_saving_but_not_running(saved, tmp_path):
    module = load(saved)
    saved.write_bytes(b"")
    np.testing.assert_array_equal(module(X), network()[1](X))
    with pytest.raises(VoxcError, match="damaged"):
        module.save(tmp_path / "copy.voxc")
    assert os.listdir(tmp_path) == [saved.name]


def test_a_recompressed_module_runs(saved):
    rezip(saved, compression=zipfile.ZIP_DEFLATED)
    np.testing.assert_array_equal(load(saved)(X), network()[1](X))


@pytest.mark.parametrize("read", [load, read_manifest])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.mkdir(), "folder"),
        (lambda path: os.mkfifo(path), "pipe"),
        (lambda path: path.write_bytes(b"\x08\x08\x12\x07pytorch"), "not a voxc module"),
        (lambda path: np.savez(path, x=X), "not a voxc module"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
    ],
)
def test_a_file_that_is_no_module(read, make, message, tmp_path):
    make(tmp_path / "m.npz")
    with pytest.raises(VoxcError, match=f"m.npz.*{message}"):
        read(tmp_path / "m.npz")


@pytest.mark.parametrize("read", [load, read_manifest])
@pytest.mark.parametrize("member", ["manifest.json", "manifest.sha256", "model.so", "pool.so", "weights.bin"])
@pytest.mark.parametrize(
    "change", [lambda data: data[:-1], lambda data: data + b" ", lambda data: data[::-1], lambda data: None]
)
def test_an_altered_member_is_caught_before_any_code(read, member, change, saved, no_code_is_loaded):
    rezip(saved, lambda name, data: change(data) if name == member else data)
    with pytest.raises(VoxcError, match="damaged|no manifest"):
        read(saved)


def test_damage_anywhere_gives_the_clean_result_or_a_message(saved):
    whole, expected, random = saved.read_bytes(), network()[1](X), np.random.default_rng(0)
    for length in random.integers(1, len(whole), 30):
        saved.write_bytes(whole[:length])
        with pytest.raises(VoxcError):
            load(saved)
    zip_structure = [*range(64), *range(len(whole) - 320, len(whole))]
    for place in [*zip_structure, *random.integers(0, len(whole), 50)]:
        altered = bytearray(whole)
        altered[place] ^= random.integers(1, 256)
        saved.write_bytes(altered)
        try:
            module = load(saved)
        except VoxcError:
            continue
        np.testing.assert_array_equal(module(X), expected)


def test_a_new_module_has_the_newest_format(saved):
    assert json.loads(zipfile.ZipFile(saved).read("manifest.json"))["format_version"] == 3


def test_a_newer_format(saved, no_code_is_loaded):
    rezip(saved, lambda name, data: b'{"format_version": 4}' if name == "manifest.json" else data)
    with pytest.raises(VoxcError, match="format 4.*upgrade"):
        load(saved)


def test_a_newer_c_interface():
    library = link_library([], "const int voxc_interface_version = 2;", TARGET)
    with pytest.raises(VoxcError, match="interface 2.*upgrade"):
        with_variants(copy_module(), {}, files={"model.so": library})(X)


def test_a_module_for_another_processor_saves_but_does_not_load(tmp_path, no_code_is_loaded):
    module = copy_module(target=dataclasses.replace(TARGET, features=("avx9000",)))
    module.save(tmp_path / "m.voxc")
    assert read_manifest(tmp_path / "m.voxc")["features"] == ["avx9000"]
    with pytest.raises(VoxcError, match="needs avx9000"):
        load(tmp_path / "m.voxc")
    with pytest.raises(VoxcError, match="needs avx9000"):
        module(X)
    for change, message in [({"architecture": "vax"}, "Linux on vax"), ({"device": "abacus"}, "device 'abacus'")]:
        with pytest.raises(VoxcError, match=message):
            with_variants(copy_module(), change)(X)


def test_the_first_variant_that_fits_is_chosen():
    unfit, worse = {"features": ["avx9000"], "library": "other.so"}, {"library": "other.so"}
    module = with_variants(copy_module(), unfit, {"target": "second"}, worse, files={"other.so": b"no library"})
    assert module._manifest["target"] == "second"
    np.testing.assert_array_equal(module(X), X)
    with pytest.raises(VoxcError, match="cannot load the code"):
        with_variants(module, worse | {"features": []})(X)


def test_a_library_reaches_the_bundled_ones():
    source = """#include <dlfcn.h>
        #include "voxc.h"
        const int32_t voxc_interface_version = 1;
        int32_t voxc_prepare(const VoxcContext *context, const DLTensor *weights, const DLTensor *packed) { return 0; }
        int32_t voxc_run(const VoxcContext *context, const DLTensor *packed, const DLTensor *arena,
                         const DLTensor *inputs, const DLTensor *outputs) {
            *(float *)outputs->data = *(float *)dlsym(context->bundled[0], "answer");
            return 0;
        }"""
    files = {
        "model.so": link_library([], source, TARGET, cc="cc -Wl,--no-as-needed -ldl"),
        "extra.so": link_library([], "const float answer = 42;", TARGET),
    }
    assert with_variants(copy_module(()), {"bundled": ["extra.so"]}, files=files)(0) == 42


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), whole_file(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["out"])


def test_a_write_keeps_links_modes_and_pipes(tmp_path):
    real, link, pipe = tmp_path / "real", tmp_path / "link", tmp_path / "pipe"
    real.touch(0o600)
    link.symlink_to(real)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for path in (link, pipe):
            with whole_file(path) as file:
                file.write(b"new")
        assert reader.read() == real.read_bytes() == b"new"
    assert link.is_symlink()
    assert stat.S_IMODE(real.stat().st_mode) == 0o600


@pytest.mark.parametrize("name", ["", "missing/m.voxc", "folder/"])
def test_a_path_that_cannot_be_written(name, tmp_path):
    with pytest.raises(VoxcError, match="cannot write"):
        copy_module().save(f"{tmp_path}/{name}")
    assert not os.listdir(tmp_path)
