"""A module's code on the processor."""

import contextlib
import ctypes
import functools
from collections.abc import Sequence

from ._arrays import Array
from ._device import OpenMP, Processor, Stream
from ._executable import LibraryExecutable
from ._interface import BAD_INDEX, Context, DLTensor, host_tensor
from ._system.affinity import unpinned
from ._system.library import Library
from ._system.memory import Area, Workspace

# By checksum, so that modules share their threads. A pool is never unloaded, since those are running its code.
_pools: dict[str, Library] = {}


class Native(LibraryExecutable):
    device = Processor()

    def arena_bytes(self, stream: Stream) -> int:
        """Each thread's scratch follows the intermediate results."""
        return self._arena_bytes + stream.threads * self._scratch_bytes

    def enqueue(self, addresses: Sequence[int], arena: int, stream: Stream) -> None:
        frame = self._take_frame()
        frame.bind(addresses, arena)
        context, (_, threads, openmp, profiler) = frame.context, stream
        # An older module's pool gives new workers the caller's affinity. It may start some whenever the count grows.
        may_start_workers = threads > context.threads and not openmp
        context.threads, context.scratch = threads, arena + self._arena_bytes
        context.launch, context.pool = (self._launch_openmp, ctypes.addressof(openmp)) if openmp else (self._launch, 0)
        if profiler:
            context = Context.from_buffer_copy(context)
            context.profile, context.profiler = self._pool.address("voxc_pool_profile"), profiler
        with unpinned() if may_start_workers else contextlib.nullcontext():
            status = self._run(context, self._packed.tensor, frame.arena, frame.inputs, frame.outputs)
        self._free_frames.append(frame)
        if status == BAD_INDEX:
            self.check_indices(arena, stream)
        self._check(status)

    def run(self, arrays: Sequence[Array], threads: int, stamps: Array | None = None) -> None:
        self.run_at([array.ctypes.data for array in arrays], threads, stamps=stamps)

    def run_at(
        self, addresses: Sequence[int], threads: int, openmp: OpenMP | None = None, stamps: Array | None = None
    ) -> None:
        """As `enqueue`, in an arena that all modules share."""
        stream = Stream(0, threads, openmp, 0 if stamps is None else stamps.ctypes.data)
        workspace = Workspace.take()
        try:
            area = workspace.area(self.arena_bytes(stream), self._packed, self._varies)
            self.enqueue(addresses, area.address, stream)
        finally:
            workspace.give_back()

    @functools.cached_property
    def _launch_openmp(self) -> int | None:
        return self._pool.address("voxc_pool_launch_openmp")

    def _context(self) -> Context:
        handles = (ctypes.c_void_p * len(self._bundled))(*(library.handle for library in self._bundled))
        return Context(
            ctypes.sizeof(Context), self._launch, threads=1, scratch_bytes=self._scratch_bytes, bundled=handles
        )

    def _tensor(self, address: int, shape: Sequence[int], strides: Sequence[int], dtype: str) -> DLTensor:
        return host_tensor(address, shape, strides, dtype)

    def _prepare(self, weights: Area, pool: bytes, threads: int) -> None:
        checksum = self._manifest["files"][self._manifest["pool"]]["sha256"]
        if checksum not in _pools:
            _pools[checksum] = Library(pool, self._label)
        self._pool = _pools[checksum]
        self._launch = self._pool.address("voxc_pool_launch")
        self._scratch_bytes: int = self._manifest["scratch_bytes"]
        self._varies = "sizes" in self._manifest

        self._packed = Area(self._manifest["prepare_bytes"], "the module's packed weights")
        scratch = Area(threads * self._scratch_bytes, f"the scratch of {threads} threads")
        context = self._context()
        context.threads, context.scratch = threads, scratch.address
        arguments = map(ctypes.byref, (context, weights.tensor, self._packed.tensor))
        with unpinned():
            self._check(self._library.symbols["voxc_prepare"](*arguments))
        self._packed.keep_only(self._manifest["packed_bytes"])
