"""`voxc serve`: TVM's RPC server, with the functions that describe this machine and measure a job."""

import contextlib
import dataclasses
import functools
import ipaddress
import json
import multiprocessing
import os
import pickle
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import filelock
import psutil

from voxc_runtime import VoxcError

from .fleet import DESCRIBE, MEASURE, Address, check_key, server_keys
from .runner import LocalRunner


def serve(tracker: Address, key: str, host: str, announce: Callable[[str], None]) -> None:
    """Until it is interrupted."""
    check_key(key)
    if "fork" not in multiprocessing.get_all_start_methods():
        raise VoxcError("a server needs fork, which this system lacks; run `voxc tune` on this machine itself")
    try:
        own, theirs = (ipaddress.ip_address(socket.getaddrinfo(name, None)[0][4][0]) for name in (host, tracker[0]))
    except (OSError, UnicodeError) as error:
        raise VoxcError(f"cannot find the address of {host!r} or {tracker[0]!r}: {error}; check both names") from error
    if own.is_loopback and not theirs.is_loopback:
        raise VoxcError(
            f"a server on {host} cannot be reached from the tracker's network; give this machine's address there "
            "with --host, if you trust everyone who can reach it: a server runs any code that it is sent"
        )
    server_keys(tracker)

    from tvm import rpc

    with tempfile.TemporaryDirectory(prefix="voxc-", ignore_cleanup_errors=True) as folder:
        while True:  # TVM's listener ends when a tuner vanishes in mid-session, or the tracker does for a minute
            try:
                server = rpc.Server(
                    host=host,
                    tracker_addr=tracker,
                    key=key,
                    custom_addr=None if own.is_unspecified else host,
                    silent=True,
                    reuse_addr=False,  # or two servers that start together could bind one port
                    server_init_callback=functools.partial(_prepare, Path(folder), os.getpid()),
                )
            except (OSError, ValueError) as error:
                reason = str(error).strip().rpartition("\n")[2]
                raise VoxcError(f"cannot listen on {host}: {reason}; give an address of this machine") from error
            try:
                announce(f"Serving {key!r} on {host}:{server.port}. It runs any code that it is sent.")
                server.proc.join()
            finally:
                server.terminate()
            time.sleep(1)


def _prepare(folder: Path, owner: int) -> None:
    """Runs in the listener's process. Each session is a fork of it."""
    import tvm_ffi

    runner = LocalRunner(folder)
    # Servers on one machine take turns.
    turn = Path(tempfile.gettempdir(), f"voxc-timing-{os.getuid()}.lock")

    def describe() -> str:
        facts = dataclasses.asdict(runner.machine) | {"version": metadata.version("voxc")}
        return json.dumps(facts, default=sorted)

    def measure(job: bytes, seconds: float) -> str:
        with filelock.FileLock(turn):
            results = runner.run_one(pickle.loads(job), time.monotonic() + seconds)
        return json.dumps({"processor": runner.machine.processor, "results": results})

    def end_with_owner() -> None:
        while os.getppid() == owner:
            time.sleep(0.2)
        shutil.rmtree(folder, ignore_errors=True)
        _end()

    tvm_ffi.register_global_func(DESCRIBE, describe)
    tvm_ffi.register_global_func(MEASURE, measure)
    multiprocessing.set_start_method("fork", force=True)
    threading.excepthook = lambda failure: _end()
    threading.Thread(target=end_with_owner, daemon=True).start()


def _end() -> None:
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(1)
