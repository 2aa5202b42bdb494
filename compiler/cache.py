"""A cache on disk, shared by threads and processes, for whatever is slow to compile."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.resources
import os
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs

from voxc_runtime import VoxcError
from voxc_runtime._files import whole_file

_DIGEST_BYTES = hashlib.sha256().digest_size


def cached(kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, or gave for this kind and key. A cache that cannot be used costs only time."""
    folder = Path(os.path.expanduser(os.environ.get("VOXC_CACHE_DIR") or platformdirs.user_cache_dir("voxc")))
    name = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
    entry = folder / _compiler_hash() / kind / name
    if (value := _read(entry)) is not None:
        return value
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):  # the latter on a file system without locks
            entry.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(entry.with_suffix(".lock")))
        if (value := _read(entry)) is None:  # another holder of the lock may have built it
            value = build()
            with contextlib.suppress(VoxcError), whole_file(entry) as file:
                file.write(_checksum(entry, value) + value)
    return value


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
