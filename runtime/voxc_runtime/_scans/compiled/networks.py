"""An ensemble's networks on their device, each run up to its head if the job's kernels can do the rest."""

import contextlib
import copy
import ctypes
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._arrays import Port
from ..._device import Buffer
from ..._executable import LibraryExecutable
from ..._system.memory import INTERMEDIATES, Workspace
from ..blend import Region
from ..ensemble import Certainty, Ensemble
from .boxes import Box
from .workers import Worker, executable_of, has_kernels, working


def takes_ensemble(ensemble: Ensemble) -> bool:
    """Whether every module has kernels for its windows, on one device."""
    return (
        all(
            has_kernels(module)
            and "index_checks" not in module._manifest
            and ensemble.classes <= module._manifest["job"]["most_classes"]
            and module._inputs[0].dtype == port.dtype == np.float32
            for module, port in zip(ensemble.modules, ensemble.outputs)
        )
        and len({getattr(executable_of(module).device, "number", None) for module in ensemble.modules}) == 1
    )


@contextlib.contextmanager
def networks_of(ensemble: Ensemble) -> Iterator[list["Network"]]:
    """They run one after another, so they share an arena, and the memory of their inputs and outputs."""
    executables = list(map(executable_of, ensemble.modules))
    with working(ensemble.modules[0], ensemble.most_threads) as worker, contextlib.ExitStack() as held:
        size = max(executable.arena_bytes(worker.stream) for executable in executables)
        if worker.is_host:
            held.callback((workspace := Workspace.take()).give_back)
            arena: Buffer = workspace.area(size, executables[0]._packed, executables[0]._varies)  # type: ignore[attr-defined]
        else:
            arena = worker.device.allocate(size, INTERMEDIATES)
        memory: dict[tuple[int, int], Box] = {}
        yield [
            Network(worker, executable, port, arena.address, memory)
            for executable, port in zip(executables, ensemble.outputs)
        ]


class Sum(NamedTuple):
    """Totals that take a region of a window, with the whole window's weights."""

    totals: Box
    region: Region
    weights: Box

    def add(self, worker: Worker, kernel: str, source: Sequence[int], times: float) -> None:
        *shape, channels = *self.totals.shape[:3], self.totals.shape[3] - 1
        words = *source, *self.totals.words(3), *self.weights[self.region].words(3)
        worker.launch(kernel, *words, float(times), channels, -(-channels // worker.lanes), *shape)


class Network:
    """Boxes of a window are (samples, D, H, W, channels)."""

    def __init__(
        self,
        worker: Worker,
        executable: LibraryExecutable,
        scores: Port,
        arena: int,
        memory: dict[tuple[int, int], Box],
    ) -> None:
        self.worker = worker.with_kernels_of(executable)
        self._head = executable._manifest["job"].get("head", {})
        self.features: int = self._head["features"] if self._head else 0
        self._classes, (inputs, outputs) = scores.shape[1], executable.ports

        def place(number: int, port: Port) -> Box:
            size = math.prod(port.shape) * port.dtype.itemsize
            if (number, size) not in memory:
                memory[number, size] = worker.empty([size], 1)
            return memory[number, size]

        self._ports = [place(*each) for each in enumerate(inputs + outputs * (not self._head))]
        self.input = _window(self._ports[0].address, inputs[0])
        addresses = [box.address for box in self._ports]
        if self._head:
            self._reads = (ctypes.c_int64 * (2 + len(self._head["sample_strides"])))()
            executable = _trunk(executable, self._reads)
            addresses.append(addresses[0])  # for the output, which a trunk never touches
        else:
            self._scores = _window(addresses[1 + [port.name for port in outputs].index(scores.name)], scores)
        self.run = worker.device.record(lambda: executable.enqueue(addresses, arena, worker.stream), worker.stream)
        self._doubt = worker.zeros([1])

    @property
    def matrix(self) -> Box:
        """The head's, once the network has run."""
        return Box.dense(self._reads[0], [self.features + 1, self._head["columns"]])

    def weigh(self, sample: int, mirrored: Sequence[int], sum_: Sum, times: float, keeps_features: bool) -> None:
        """Adds a region of the last pass, mirrored back."""
        kernel = "weigh_features" if keeps_features else "weigh_head" if self._head else "weigh"
        sum_.add(self.worker, kernel, self._source(sample, mirrored, sum_.region, keeps_features), times)

    def is_certain(self, sample: int, certainty: Certainty) -> bool:
        """Whether the last pass finds only background, beyond doubt."""
        worker, source = self.worker, self._source(sample, (), (), keeps_features=False)
        worker.device.clear(self._doubt.address, 4, worker.stream)
        limit, has_background = certainty
        worker.launch(
            "judge_head" if self._head else "judge",
            *source,
            self._doubt.address,
            float(limit),
            has_background,
            self._classes,
            *self.input.shape[1:4],
        )
        return not worker.is_set(self._doubt)

    def _source(self, sample: int, mirrored: Sequence[int], region: Region, keeps_features: bool) -> list[int]:
        if not self._head:
            return list(self._scores[sample].flipped(mirrored)[region].words(4))
        _, address, *operands = self._reads
        features = Box.dense(address, [*self.input.shape[:4], self.features], self._head["item_bytes"])
        return [
            *features[sample].flipped(mirrored)[region].words(4),
            *(first + 4 * sample * stride for first, stride in zip(operands, self._head["sample_strides"])),
            *(() if keeps_features else self.matrix.words(1)),
        ]


def _trunk(executable: LibraryExecutable, reads: "ctypes.Array[ctypes.c_int64]") -> LibraryExecutable:
    """It stops before the head, and fills `reads` with the addresses of its matrix, features and operands."""
    function, trunk = executable._library.symbols["voxc_run_trunk"], copy.copy(executable)
    function.argtypes = [*executable._run.argtypes, ctypes.c_void_p]
    trunk._run = lambda *arguments: function(*arguments, reads)  # type: ignore[assignment]
    return trunk


def _window(address: int, port: Port) -> Box:
    """A slice is one voxel deep."""
    flat = 5 - len(port.shape)
    (samples, channels, *sizes), (across, between, *strides) = port.shape, (stride // 4 for stride in port.strides)
    return Box(address, (samples, *[1] * flat, *sizes, channels), (across, *[0] * flat, *strides, between))
