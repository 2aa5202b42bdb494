import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from voxc import cache
from voxc.cache import cached


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_belongs_to_its_kind_key_and_compiler(monkeypatch):
    assert cached("kernel", "a/b", lambda: b"") == b""
    assert cached("kernel", "a/b", lambda: b"again") == b""
    assert cached("kernel", "a/c", lambda: b"key") == b"key"
    assert cached("library", "a/b", lambda: b"kind") == b"kind"
    monkeypatch.setattr(cache, "_compiler_hash", lambda: "newer")
    assert cached("kernel", "a/b", lambda: b"compiler") == b"compiler"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(damage, folder):
    cached("kernel", "key", lambda: b"first")
    (entry,) = (path for path in folder.glob("*/kernel/*") if not path.suffix)
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("kernel", "key", lambda: b"second") == b"second"
    assert cached("kernel", "key", lambda: b"third") == b"second"


def test_a_cache_that_cannot_be_written_still_builds(folder):
    folder.write_text("a file in the folder's place")
    assert [cached("kernel", "key", lambda value=value: value) for value in (b"1", b"2")] == [b"1", b"2"]


def test_a_failed_build_is_passed_on_and_not_kept():
    def fail():
        raise OSError("from the build")

    with pytest.raises(OSError, match="from the build"):
        cached("kernel", "key", fail)
    assert cached("kernel", "key", lambda: b"value") == b"value"


def test_threads_share_one_build():
    def ask(index):
        return cached("kernel", "key", lambda: time.sleep(0.1) or bytes([index]))

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(ask, range(4)))) == 1


def test_processes_share_one_build():
    script = """
import os, time
from voxc.cache import cached
print(cached("kernel", "key", lambda: time.sleep(0.5) or str(os.getpid()).encode()).decode())
"""
    processes = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (int(process.communicate(timeout=120)[0]) for process in processes)
    assert first == second


def age(folder, seconds):
    for path in folder.rglob("*"):
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


def test_the_cache_stays_within_its_limit_and_keeps_what_was_used_last(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 1 << 20)
    for number in range(30):
        monkeypatch.setattr(cache, "_compiler_hash", lambda number=number: f"{number // 5:016x}")
        cached("kernel", str(number), lambda: bytes(100_000))
        monkeypatch.setattr(cache, "_compiler_hash", lambda: "f" * 16)
        assert cached("cuda", "often", lambda number=number: bytes([number]) * 100_000)[0] == 0
        assert sum(path.stat().st_size for path in folder.glob("*/*/*")) <= 1 << 20
        age(folder, 60)
    assert sorted(int(path.name, 16) for path in folder.iterdir())[:-1] == [4, 5]
    cached("kernel", "too large", lambda: bytes(2 << 20))
    assert sum(path.stat().st_size for path in folder.glob("*/*/*")) <= 1 << 20
    assert cached("cuda", "often", lambda: b"again")[0] == 0


def test_pruning_takes_what_is_long_unused_and_only_the_caches_own(folder):
    old, entry = "0123456789abcdef", "a" * 64
    own = [f"{old}/kernel/{entry}", f"{old}/kernel/{entry}.lock", f"{old}/cuda/.voxc-{old}.partial"]
    others = ["notes.txt", entry, f"{old}/kernel/mine", f"{old}/blobs/{entry}", f"results/kernel/{entry}"]
    for name in (*own, *others):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    age(folder, cache.LIMIT_SECONDS + 60)
    (folder / ("e" * 16)).symlink_to(folder / "results")
    cached("kernel", "key", lambda: b"value")
    assert [name for name in (*own, *others) if (folder / name).exists()] == others
    assert cached("kernel", "key", lambda: b"again") == b"value"


def test_pruning_is_rare_and_costs_its_victims_only_time(folder, monkeypatch):
    with mock.patch.object(cache, "_prune") as prune:
        for key in "abcabc":
            cached("kernel", key, lambda: b"value")
    assert prune.call_count == 1
    monkeypatch.setattr(cache, "LIMIT_BYTES", 0)
    assert cached("kernel", "d", lambda: cache._prune(folder) or b"pruned meanwhile") == b"pruned meanwhile"
