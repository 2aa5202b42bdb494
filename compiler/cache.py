"""A cache on disk, shared by threads and processes, for whatever is slow to compile."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.resources
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, get_args

import filelock
import platformdirs

from voxc_runtime import VoxcError
from voxc_runtime._toolchain import user_path, whole_file

Kind = Literal["default", "kernel", "library", "cuda", "module"]

LIMIT_BYTES = 1 << 30
LIMIT_SECONDS = 30 * 24 * 3600  # since an entry's last use

_DIGEST_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096  # what even an empty file counts as
_WRITTEN_SHARE = 8  # a pruning leaves room for an eighth of the limit, and the next one comes when that is written
# VOXC_CACHE_DIR may be any folder, so only these names, at these depths, count as the cache's.
_OWN_NAMES = (r"[0-9a-f]{16}", "|".join(get_args(Kind)), r"[0-9a-f]{64}(\.lock)?|\.voxc-[0-9a-f]{16}\.partial")

_room: Counter[Path] = Counter()  # what this process may write to each folder before it prunes again


def cache_folder() -> Path:
    return user_path(os.environ.get("VOXC_CACHE_DIR") or platformdirs.user_cache_dir("voxc", appauthor=False))


def cached(kind: Kind, key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, or gave for this kind and key. A cache that cannot be used costs only time."""
    folder = cache_folder()
    name = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
    entry = folder / _compiler_hash() / kind / name
    if (value := _read(entry)) is not None:
        with contextlib.suppress(OSError):
            os.utime(entry)  # its last use
        return value
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):  # the latter on a file system without locks
            entry.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(entry.with_suffix(".lock")))
        if (value := _read(entry)) is None:  # another holder of the lock may have built it
            value = build()
            with contextlib.suppress(VoxcError), whole_file(entry) as file:
                file.write(_checksum(entry, value) + value)
    _room[folder] -= len(value) + 2 * _BLOCK_BYTES
    if _room[folder] < 0:
        _room[folder] = LIMIT_BYTES // _WRITTEN_SHARE
        _prune(folder)
    return value


def _prune(folder: Path) -> None:
    """Keeps what was used last. It takes no lock: whoever loses an entry, or a lock's file, only builds again."""
    files = []
    for path in _own_files(str(folder), *_OWN_NAMES):
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            files.append((status.st_mtime, max(status.st_size, _BLOCK_BYTES), path))
    room, oldest = LIMIT_BYTES - LIMIT_BYTES // _WRITTEN_SHARE, time.time() - LIMIT_SECONDS
    newer, thinned = 0, set()
    for used, size, path in sorted(files, reverse=True):
        if size <= room:  # one that can never fit must not push the others out
            newer += size
            if newer <= room and used > oldest:
                continue
        thinned.add(Path(path).parent)
        with contextlib.suppress(OSError):
            os.unlink(path)
    for kind in thinned:
        with contextlib.suppress(OSError):  # unless they are empty
            kind.rmdir()
            kind.parent.rmdir()


def _own_files(folder: str, name: str, *deeper: str) -> Iterator[str]:
    """It follows no link."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if re.fullmatch(name, entry.name) and not entry.is_symlink():
                yield from _own_files(entry.path, *deeper) if deeper else [entry.path]


def _read(entry: Path) -> bytes | None:
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    value = stored[_DIGEST_BYTES:]
    return value if stored[:_DIGEST_BYTES] == _checksum(entry, value) else None


def _checksum(entry: Path, value: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + value).digest()


@functools.cache
def _compiler_hash() -> str:
    """Changes with anything that could change the generated code."""
    digest = hashlib.sha256(importlib.metadata.version("apache-tvm").encode())
    support = Path(str(importlib.resources.files("voxc.targets")))
    records = Path(str(importlib.resources.files("voxc.autotune_logs")))
    sources = [*Path(__file__).parent.rglob("*.py"), *support.glob("*.[ch]"), *records.glob("*.jsonl")]
    for source in sorted(sources):
        digest.update(hashlib.sha256(source.read_bytes()).digest())
    return digest.hexdigest()[:16]
