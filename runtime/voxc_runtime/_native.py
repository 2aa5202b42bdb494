"""A module's code, loaded and prepared, and the memory of its calls."""

import contextlib
import copy
import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from ._arrays import Array, Port
from ._errors import IndexOutOfRange, VoxcError
from ._files import Contents
from ._interface import (
    ALIGNMENT,
    BAD_INDEX,
    FAILURES,
    INTERFACE_VERSION,
    OPEN_INTERFACE_VERSION,
    Context,
    DLTensor,
    host_tensor,
)
from ._manifest import FlatManifest
from ._sizes import Probe, Shapes
from ._system.affinity import unpinned
from ._system.host import why_unfit
from ._system.library import Library
from ._system.memory import Area, Workspace

# By checksum, so that modules share their threads. A pool is never unloaded, since those are running its code.
_pools: dict[str, Library] = {}
_KEPT_SIZES = 256  # each takes a few KB, and saves a call about 0.1 ms


class OpenMP(ctypes.Structure):
    """Another library's OpenMP runtime, as in pool.c. Calls that borrow its threads do not compete with them."""

    _fields_ = (("parallel", ctypes.c_void_p), ("thread_number", ctypes.c_void_p))


class _Frame:
    """The arguments of one call in progress."""

    def __init__(self, manifest: FlatManifest, context: Context) -> None:
        self.context = context
        ports = manifest["inputs"] + manifest["outputs"]
        self._all_tensors = (DLTensor * len(ports))(
            *(host_tensor(0, port["shape"], port["strides"], port["dtype"]) for port in ports)
        )
        self.tensors = list(self._all_tensors)
        self.inputs = ctypes.addressof(self._all_tensors)
        self.outputs = self.inputs + len(manifest["inputs"]) * ctypes.sizeof(DLTensor)


class Native:
    _ports: tuple[list[Port], list[Port]] | None = None

    def __init__(
        self, contents: Contents, manifest: FlatManifest, threads: int, siblings: Sequence["Native"] = ()
    ) -> None:
        """`siblings` are other folds of the same module."""
        self._label = contents.label
        self._manifest = manifest
        self._free_frames: list[_Frame] = []
        self._varies = "sizes" in manifest
        self._sized: dict[Shapes, Native] = {}
        if why_unfit(manifest):
            reasons = "; ".join(f"its code for {each['target']} {why_unfit(each)}" for each in manifest["variants"])
            raise VoxcError(f"cannot run {self._label} here: {reasons}; compile the model for this machine")

        # Every checksum comes before any code.
        weights = _read_weights(contents, manifest["weights"])
        names = (manifest["library"], manifest["pool"], *manifest["bundled"])
        code = {name: contents.read(name) for name in names}
        for name in manifest["files"].keys() - {manifest["weights"], *names}:
            contents.check(name)

        self._bundled = [Library(code[name], self._label) for name in manifest["bundled"]]
        twins = [each._library for each in siblings if each._manifest["library"] == manifest["library"]]
        self._library: Library = twins[0] if twins else Library(code[manifest["library"]], self._label)
        version = ctypes.c_int32.in_dll(self._library.symbols, "voxc_interface_version").value
        if version != (known := OPEN_INTERFACE_VERSION if "sizes" in manifest else INTERFACE_VERSION):
            raise VoxcError(
                f"{self._label} has C interface {version}, and this voxc_runtime knows interface {known}; "
                "upgrade voxc_runtime"
            )
        pool_checksum = manifest["files"][manifest["pool"]]["sha256"]
        if pool_checksum not in _pools:
            _pools[pool_checksum] = Library(code[manifest["pool"]], self._label)
        self._pool = _pools[pool_checksum]
        self._run = self._library.symbols["voxc_run"]
        self._run.argtypes = [ctypes.POINTER(Context), *[ctypes.POINTER(DLTensor)] * 2, *[ctypes.c_void_p] * 2]
        self._launch = self._pool.address("voxc_pool_launch")
        self._arena_bytes: int = -(-manifest["arena_bytes"] // ALIGNMENT) * ALIGNMENT
        self._scratch_bytes: int = manifest["scratch_bytes"]
        self._packed = self._prepare(weights, threads)

    @property
    def ports(self) -> tuple[list[Port], list[Port]]:
        """The inputs and the outputs. A cached_property would hold a lock that a fork could copy."""
        if self._ports is None:
            self._ports = list(map(Port, self._manifest["inputs"])), list(map(Port, self._manifest["outputs"]))
        return self._ports

    def probe(self) -> Probe:
        return Probe(self._library.symbols, self._manifest)

    def takes(self, shapes: Shapes) -> bool:
        return shapes in self._sized or self.probe().takes(shapes)

    def at(self, shapes: Shapes) -> "Native":
        """With open sizes, the same code and packed weights as a module fixed for these inputs."""
        if "sizes" not in self._manifest:
            return self
        if (sized := self._sized.get(shapes)) is None:
            manifest: Any = {**self._manifest, **self.probe().describe(shapes)}
            del manifest["sizes"]
            sized = copy.copy(self)
            sized._manifest, sized._arena_bytes = manifest, manifest["arena_bytes"]
            sized._ports, sized._free_frames, sized._sized = None, [], {}
            if len(self._sized) >= _KEPT_SIZES:
                self._sized.clear()  # atomic, as dropping the oldest is not
            self._sized[shapes] = sized
        return sized

    def run(self, arrays: Sequence[Array], threads: int, stamps: Array | None = None) -> None:
        """`arrays` are the inputs and then the outputs. `stamps` gets the clock before each kernel, and at the end."""
        self.run_at([array.ctypes.data for array in arrays], threads, stamps=stamps)

    def run_at(
        self, addresses: Sequence[int], threads: int, openmp: OpenMP | None = None, stamps: Array | None = None
    ) -> None:
        """The caller vouches that each address holds an array with its port's shape, strides and dtype."""
        try:
            frame = self._free_frames.pop()  # atomic, so there is no lock for a fork to copy
        except IndexError:
            frame = _Frame(self._manifest, self._context())
        for tensor, address in zip(frame.tensors, addresses, strict=True):
            tensor.data = address
        context = frame.context
        # An older module's pool gives new workers the caller's affinity. It may start some whenever the count grows.
        may_start_workers = threads > context.threads and not openmp
        context.threads = threads
        context.launch, context.pool = (self._launch_openmp, ctypes.addressof(openmp)) if openmp else (self._launch, 0)
        if stamps is not None:
            context = Context.from_buffer_copy(context)
            context.profile = self._pool.address("voxc_pool_profile")
            context.profiler = stamps.ctypes.data
        workspace = Workspace.take()
        try:
            area = workspace.area(self._arena_bytes + threads * self._scratch_bytes, self._packed, self._varies)
            context.scratch = area.address + self._arena_bytes
            with unpinned() if may_start_workers else contextlib.nullcontext():
                status = self._run(context, self._packed.tensor, area.tensor, frame.inputs, frame.outputs)
            if status == BAD_INDEX:
                self._check_indices(context, area.tensor)
        finally:
            workspace.give_back()
        self._free_frames.append(frame)
        self._check(status)

    @functools.cached_property
    def _launch_openmp(self) -> int | None:
        return self._pool.address("voxc_pool_launch_openmp")

    def _context(self) -> Context:
        handles = (ctypes.c_void_p * len(self._bundled))(*(library.handle for library in self._bundled))
        return Context(ctypes.sizeof(Context), self._launch, scratch_bytes=self._scratch_bytes, bundled=handles)

    def _prepare(self, weights: Area, threads: int) -> Area:
        packed = Area(self._manifest["prepare_bytes"], "the module's packed weights")
        scratch = Area(threads * self._scratch_bytes, f"the scratch of {threads} threads")
        context = self._context()
        context.threads, context.scratch = threads, scratch.address
        arguments = map(ctypes.byref, (context, weights.tensor, packed.tensor))
        with unpinned():
            self._check(self._library.symbols["voxc_prepare"](*arguments))
        packed.keep_only(self._manifest["packed_bytes"])
        return packed

    def _check_indices(self, context: Context, arena: DLTensor) -> None:
        """Of the last call with this arena. On a GPU it waits for that call."""
        if reasons := self._manifest.get("index_checks"):
            which = ctypes.c_int64()
            status = self._library.symbols["voxc_check_indices"](*map(ctypes.byref, (context, arena, which)))
            if status == BAD_INDEX:
                raise IndexOutOfRange(f"{reasons[which.value]}; check the indices among the inputs")
            self._check(status)

    def _check(self, status: int) -> None:
        if status:
            reason = FAILURES.get(status, f"status {status}")
            raise VoxcError(f"the library of {self._label} stopped: {reason}; compile the model again")


def _read_weights(contents: Contents, name: str) -> Area:
    weights = Area(contents.manifest["files"][name]["bytes"], "the module's weights")
    filled = 0
    for chunk in contents.chunks(name):
        weights.bytes[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return weights
