"""A compiled network, as its user sees it."""

import dataclasses
import numbers
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from ._arrays import Array, Port, Spec
from ._cuda.arrays import is_on_device
from ._cuda.calls import Calls, run_with_device_arrays
from ._cuda.code import CudaExecutable
from ._cuda.folds import MeanOnGpu, can_add_folds
from ._errors import ArgumentError
from ._executable import Executable
from ._files import Contents, FilePath
from ._folds import MeanOfFolds
from ._native import Native
from ._sizes import Shapes
from ._system.host import default_threads

MAX_THREADS = 1024  # as in the thread pool

# A fork waits for any load in progress, so that the child finds the lock open.
_loading = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


class Module:
    """A compiled network, from `load` or `voxc.compile`. Several threads may call it at once."""

    def __init__(self, contents: Contents, threads: int | None = None) -> None:
        self.threads = threads
        self._contents = contents
        self._manifest = contents.flat_manifest()
        self._inputs = [Port(entry) for entry in self._manifest["inputs"]]
        self._outputs = [Port(entry) for entry in self._manifest["outputs"]]
        self._is_for_gpu = self._manifest["device"] == "cuda"
        self._is_open = "sizes" in self._manifest
        self._native: Executable | None = None
        self._recipe = contents.manifest.get("recipe")
        self._siblings: list[Any] = []  # those folds of its module that are loaded
        count = len(contents.manifest.get("folds", ()))
        self._several_folds = [Module(contents.of_fold(index)) for index in range(count)] if count > 1 else []
        for fold in self._several_folds:
            fold._siblings = self._siblings

    @property
    def inputs(self) -> tuple[Spec, ...]:
        """The name, shape and dtype of each input, in order. An open size is its name."""
        return _specs(self._inputs)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        """The name, shape and dtype of each output, in order. An open size is a name, or a formula of names."""
        return _specs(self._outputs)

    @property
    def threads(self) -> int:
        """How many threads each call uses. Setting None takes all that the process may use."""
        return self._threads

    @threads.setter
    def threads(self, count: int | None) -> None:
        self._threads: int = min(default_threads(), MAX_THREADS) if count is None else checked_threads(count)
        self._chosen_threads = count

    def __call__(self, *arrays: npt.ArrayLike) -> Any:
        """Takes the inputs in order. Gives the output, or a tuple where there are several. Folds are averaged."""
        if len(arrays) != len(self._inputs):
            raise ArgumentError(
                f"the module takes one array for each of its inputs ({_names(self._inputs)}), and got {len(arrays)}"
            )
        if self._is_for_gpu and any(map(is_on_device, arrays)):
            results = list(self.run({port.name: value for port, value in zip(self._inputs, arrays)}).values())
        else:
            results = self._execute([port.as_array(value) for port, value in zip(self._inputs, arrays)], {})
        return results[0] if len(results) == 1 else tuple(results)

    def run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None, *, stream: Any = None
    ) -> dict[str, Any]:
        """Takes and gives arrays by name. Any outputs named in `out` are written into those arrays.

        A module for a GPU also takes arrays that are there. With those alone and a `stream`, it only queues its work.
        """
        if stream is not None and not self._is_for_gpu:
            raise ArgumentError(
                f"only a module for a GPU takes a stream, and this one is for {self._manifest['target']}"
            )
        if self._is_for_gpu:
            self._check_inputs(inputs)
            _check_names(out := {} if out is None else out, self._outputs, "out", "output")
            if stream is not None or any(map(is_on_device, (*inputs.values(), *out.values()))):
                given = [inputs[port.name] for port in self._inputs]
                wanted = [out.get(port.name) for port in self._outputs]
                executable = self._native or self._load()
                results = run_with_device_arrays(self._calls(), executable, given, wanted, stream)
                return {port.name: result for port, result in zip(self._outputs, results, strict=True)}
        arrays = self._in_order(inputs)
        if out is not None:
            self._check_out(out, arrays)
        results = self._execute(arrays, out or {})
        return {port.name: result for port, result in zip(self._outputs, results, strict=True)}

    def save(self, path: FilePath) -> None:
        """Writes the module file whole, or not at all."""
        self._contents.save(path)

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy chooses its variant and its default threads where it arrives, and loads at its first call."""
        return Module, (self._contents, self._chosen_threads)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{port.name!r}: {port.dtype}[{', '.join(map(str, port.open_shape))}]" for port in ports)
            for ports in (self._inputs, self._outputs)
        )
        return f"<voxc module for {self._manifest['target']}: ({inputs}) -> ({outputs})>"

    def _profile(self, inputs: Mapping[str, npt.ArrayLike]) -> list[float]:
        """Runs once, and gives the seconds of each of the manifest's kernels."""
        stamps = np.zeros(len(self._manifest["kernels"]) + 1)
        self._execute(self._in_order(inputs), {}, stamps)
        return [float(seconds) for seconds in np.diff(stamps)]

    def _at(self, shapes: Sequence[Sequence[int]]) -> "Module":
        """With open sizes, a module that is fixed for these inputs, and shares this one's code and packed weights."""
        return _AtSizes(self, tuple(map(tuple, shapes))) if self._is_open else self

    def _on_gpu(self, number: int) -> Self:
        """A new module, which chooses its variant for that GPU, and loads there at its first call."""
        return type(self)(dataclasses.replace(self._contents, gpu=number), self._chosen_threads)

    def _folds(self) -> list["Module"]:
        """A module for each fold, with this one's threads."""
        for fold in self._several_folds:
            fold._threads, fold._chosen_threads = self._threads, self._chosen_threads
        return list(self._several_folds) or [self]

    def _load(self) -> Executable:
        with _loading:
            if self._native is None and self._several_folds:
                mean = MeanOnGpu if self._is_for_gpu and can_add_folds(self._manifest) else MeanOfFolds
                self._native = mean([fold._load() for fold in self._folds()])
            elif self._native is None:
                kind = CudaExecutable if self._is_for_gpu else Native
                self._native = kind(self._contents, self._manifest, self._threads, self._siblings)
                self._siblings.append(self._native)
            return self._native

    def _calls(self) -> Calls:
        """On a GPU, what holds the arenas."""
        first = self._folds()[0]._load()
        assert isinstance(first, CudaExecutable)
        return first.calls

    def _execute(
        self, arrays: Sequence[Array], out: Mapping[str, Array], stamps: Array | None = None, threads: int | None = None
    ) -> list[Array]:
        sized = self._sized_for(arrays)
        given, wanted = sized.ports if sized else (self._inputs, self._outputs)
        inputs = [port.as_input(array) for port, array in zip(given, arrays, strict=True)]
        native = sized or self._native or self._load()
        results = [
            out[port.name] if port.name in out and port.is_ready(out[port.name]) else port.allocate() for port in wanted
        ]
        native.run(inputs + results, threads or self._threads, stamps)
        for index, port in enumerate(self._outputs if out else ()):
            if port.name in out and results[index] is not out[port.name]:
                np.copyto(out[port.name], results[index])
                results[index] = out[port.name]
        return results

    def _sized_for(self, arrays: Sequence[Array]) -> Executable | None:
        if not self._is_open:
            return None
        shapes = tuple(
            array.shape if array.ndim == len(port.shape) else port.with_every_axis(array).shape
            for port, array in zip(self._inputs, arrays, strict=True)
        )
        return (self._native or self._load()).at(shapes)

    def _in_order(self, inputs: Mapping[str, npt.ArrayLike]) -> list[Array]:
        self._check_inputs(inputs)
        return [port.as_array(inputs[port.name]) for port in self._inputs]

    def _check_inputs(self, inputs: Mapping[str, Any]) -> None:
        _check_names(inputs, self._inputs, "inputs", "input")
        if missing := [port for port in self._inputs if port.name not in inputs]:
            raise ArgumentError(f"nothing was given for {_names(missing)}; give all of {_names(self._inputs)}")

    def _check_out(self, out: Mapping[str, Array], arrays: Sequence[Array]) -> None:
        _check_names(out, self._outputs, "out", "output")
        in_use = {f"input {port.name!r}": array for port, array in zip(self._inputs, arrays, strict=True)}
        sized = self._sized_for(arrays)
        for port in sized.ports[1] if sized else self._outputs:
            if port.name in out:
                port.check_out(out[port.name])
                for owner, other in in_use.items():
                    if np.shares_memory(out[port.name], other):
                        raise ArgumentError(f"out[{port.name!r}] shares memory with {owner}; give it its own array")
                in_use[f"out[{port.name!r}]"] = out[port.name]


class _AtSizes(Module):
    def __init__(self, whole: Module, shapes: Shapes) -> None:
        vars(self).update(vars(whole))
        self._whole, self._shapes, self._is_open = whole, shapes, False
        self._native = whole._load().at(shapes)
        self._manifest, (self._inputs, self._outputs) = self._native._manifest, self._native.ports
        self._several_folds = [fold._at(shapes) for fold in whole._several_folds]
        self._manifest = {**self._manifest, "kernels": whole._load().probe().kernels(shapes)}

    def __reduce__(self) -> tuple[Any, ...]:
        return _AtSizes, (self._whole, self._shapes)


def load(path: FilePath, threads: int | None = None) -> Module:
    """Checks a module file, loads its code and packs its weights. It is native code: load only what you trust."""
    contents = Contents.on_disk(path)
    if "task" in contents.manifest:  # its models are checked and loaded as they are needed
        from ._tasks.module import TaskModule

        return TaskModule(contents, threads)
    module = Module(contents, threads)
    module._load()
    return module


def checked_threads(count: object) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 1 <= int(count) <= MAX_THREADS:
        raise ArgumentError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {count!r}")
    return int(count)


def _specs(ports: Sequence[Port]) -> tuple[Spec, ...]:
    return tuple(Spec(port.name, port.open_shape, port.dtype.name) for port in ports)


def _names(ports: Sequence[Port]) -> str:
    return ", ".join(repr(port.name) for port in ports) or "none"


def _check_names(arrays: object, ports: Sequence[Port], argument: str, role: str) -> None:
    if not isinstance(arrays, Mapping):
        raise ArgumentError(
            f"`{argument}` is of type {type(arrays).__name__}; give a dict of arrays by name ({_names(ports)})"
        )
    known = {port.name for port in ports}
    for name in arrays:
        if name not in known:
            raise ArgumentError(f"the module has no {role} named {name!r}; its {role}s are: {_names(ports)}")
