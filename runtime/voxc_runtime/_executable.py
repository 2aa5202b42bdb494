"""A module's code, loaded and prepared on its device."""

import abc
import copy
import ctypes
from collections.abc import Sequence
from typing import Any, Self

from ._arrays import Array, Port
from ._device import Device, Stream
from ._errors import IndexOutOfRange, VoxcError
from ._files import Contents
from ._interface import ALIGNMENT, BAD_INDEX, FAILURES, INTERFACE_VERSION, OPEN_INTERFACE_VERSION, Context, DLTensor
from ._manifest import FlatManifest
from ._sizes import Probe, Shapes
from ._system.host import why_unfit
from ._system.library import Library
from ._system.memory import Area

_KEPT_SIZES = 256  # each takes a few KB, and saves a call about 0.1 ms


class Executable(abc.ABC):
    """Several threads may use one at once, each with an arena of its own."""

    device: Device
    _manifest: FlatManifest
    _ports: tuple[list[Port], list[Port]] | None = None

    @property
    def ports(self) -> tuple[list[Port], list[Port]]:
        """The inputs and the outputs. A cached_property would hold a lock that a fork could copy."""
        if self._ports is None:
            self._ports = list(map(Port, self._manifest["inputs"])), list(map(Port, self._manifest["outputs"]))
        return self._ports

    @abc.abstractmethod
    def probe(self) -> Probe: ...

    @abc.abstractmethod
    def takes(self, shapes: Shapes) -> bool: ...

    @abc.abstractmethod
    def at(self, shapes: Shapes) -> Self:
        """With open sizes, the same code and packed weights as a module fixed for these inputs."""

    @abc.abstractmethod
    def arena_bytes(self, stream: Stream) -> int:
        """What a call on this stream needs for its intermediate results: a multiple of ALIGNMENT."""

    @abc.abstractmethod
    def enqueue(self, addresses: Sequence[int], arena: int, stream: Stream) -> None:
        """Puts one call on the stream. It never allocates on the device, and never waits for a GPU.

        `addresses` are the inputs' and then the outputs'. The caller vouches that the device is current, that each
        address holds an array there with its port's shape, strides and dtype, and that the arena is large enough.
        """

    @abc.abstractmethod
    def check_indices(self, arena: int, stream: Stream) -> None:
        """Of the last call with this arena. On a GPU it waits for that call, and a processor's has raised already."""

    @abc.abstractmethod
    def run(self, arrays: Sequence[Array], threads: int, stamps: Array | None = None) -> None:
        """`arrays` are the inputs and then the outputs. `stamps` gets the clock before each kernel, and at the end."""


class Frame:
    """The arguments of one call in progress."""

    def __init__(self, context: Context, arena: DLTensor, tensors: Sequence[DLTensor], input_count: int) -> None:
        self.context, self.arena = context, arena
        self._all_tensors = (DLTensor * len(tensors))(*tensors)
        self._tensors = list(self._all_tensors)
        self.inputs = ctypes.addressof(self._all_tensors)
        self.outputs = self.inputs + input_count * ctypes.sizeof(DLTensor)

    def bind(self, addresses: Sequence[int], arena: int) -> None:
        self.arena.data = arena
        for tensor, address in zip(self._tensors, addresses, strict=True):
            tensor.data = address


class LibraryExecutable(Executable):
    """One library and its weights. Each device has a subclass."""

    def __init__(self, contents: Contents, manifest: FlatManifest, threads: int, siblings: Sequence[Self] = ()) -> None:
        """`siblings` are other folds of the same module."""
        self._label = contents.label
        self._manifest = manifest
        self._free_frames: list[Frame] = []
        self._sized: dict[Shapes, Self] = {}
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
        self._run = self._library.symbols["voxc_run"]
        self._run.argtypes = [ctypes.POINTER(Context), *[ctypes.POINTER(DLTensor)] * 2, *[ctypes.c_void_p] * 2]
        self._arena_bytes = aligned(manifest["arena_bytes"])
        self._prepare(weights, code[manifest["pool"]], threads)

    def probe(self) -> Probe:
        return Probe(self._library.symbols, self._manifest)

    def takes(self, shapes: Shapes) -> bool:
        return shapes in self._sized or self.probe().takes(shapes)

    def at(self, shapes: Shapes) -> Self:
        if "sizes" not in self._manifest:
            return self
        if (sized := self._sized.get(shapes)) is None:
            manifest: Any = {**self._manifest, **self.probe().describe(shapes)}
            del manifest["sizes"]
            sized = copy.copy(self)
            sized._manifest, sized._arena_bytes = manifest, aligned(manifest["arena_bytes"])
            sized._ports, sized._free_frames, sized._sized = None, [], {}
            if len(self._sized) >= _KEPT_SIZES:
                self._sized.clear()  # atomic, as dropping the oldest is not
            self._sized[shapes] = sized
        return sized

    def check_indices(self, arena: int, stream: Stream) -> None:
        if reasons := self._manifest.get("index_checks"):
            which, frame = ctypes.c_int64(), self._take_frame()
            frame.arena.data, frame.context.stream = arena, stream.handle
            frame.context.scratch = arena  # a usable context has some, which nothing here touches
            status = self._library.symbols["voxc_check_indices"](
                *map(ctypes.byref, (frame.context, frame.arena, which))
            )
            self._free_frames.append(frame)
            if status == BAD_INDEX:
                raise IndexOutOfRange(f"{reasons[which.value]}; check the indices among the inputs")
            self._check(status)

    @abc.abstractmethod
    def _prepare(self, weights: Area, pool: bytes, threads: int) -> None:
        """Packs the weights on the device. `pool` is the code of the module's thread pool."""

    @abc.abstractmethod
    def _context(self) -> Context: ...

    @abc.abstractmethod
    def _tensor(self, address: int, shape: Sequence[int], strides: Sequence[int], dtype: str) -> DLTensor: ...

    def _take_frame(self) -> Frame:
        try:
            return self._free_frames.pop()  # atomic, so there is no lock for a fork to copy
        except IndexError:
            ports = self._manifest["inputs"] + self._manifest["outputs"]
            tensors = [self._tensor(0, port["shape"], port["strides"], port["dtype"]) for port in ports]
            arena = self._tensor(0, (self._arena_bytes,), (1,), "uint8")
            return Frame(self._context(), arena, tensors, len(self._manifest["inputs"]))

    def _check(self, status: int) -> None:
        if status:
            reason = FAILURES.get(status, f"status {status}")
            raise VoxcError(f"the library of {self._label} stopped: {reason}; compile the model again")


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _read_weights(contents: Contents, name: str) -> Area:
    weights = Area(contents.manifest["files"][name]["bytes"], "the module's weights")
    filled = 0
    for chunk in contents.chunks(name):
        weights.bytes[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return weights
