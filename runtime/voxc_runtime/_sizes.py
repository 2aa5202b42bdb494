"""Asks a module's library about sizes, and explains its refusals."""

import ctypes
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ._arrays import fits, format_shape, wrong_shape
from ._errors import ArgumentError
from ._interface import BAD_SIZE, Description, DLTensor, host_tensor
from ._manifest import FlatManifest, PortEntry

Shapes = tuple[tuple[int, ...], ...]  # one for each input
Sizes = Mapping[str, int]

_BEYOND = 1024  # no network's stride is larger
_MOST_TRIES = 1 << 14


class Probe:
    """For one thread. The library alone knows what the sizes must satisfy, so sizes that work are found by trying."""

    def __init__(self, symbols: Any, manifest: FlatManifest) -> None:
        self._inputs, self._outputs = manifest["inputs"], manifest["outputs"]
        self._kernels = manifest["kernels"]
        self._typical, self._reasons = manifest["sizes"]["typical"], manifest["sizes"]["reasons"]
        self._describe, self._bytes = symbols.voxc_describe, ctypes.c_uint64(manifest["description_bytes"])
        self._memory, self._unmet = (ctypes.c_int64 * (self._bytes.value // 8))(), (ctypes.c_int64 * 1)()
        tensors = [host_tensor(0, port["shape"], port["strides"], port["dtype"]) for port in self._inputs]
        self._tensors = (DLTensor * len(tensors))(*tensors)
        self._axes = [
            (name, tensor.shape, axis)
            for tensor, port in zip(tensors, self._inputs)
            for axis, name in enumerate(port["open_shape"])
            if isinstance(name, str)
        ]

    def describe(self, shapes: Shapes) -> dict[str, Any]:
        """The keys that the manifest of a module fixed for these shapes would have otherwise."""
        sizes = self._named(shapes)
        if self._status(sizes):
            raise self._refusal(sizes)
        described = Description.from_buffer(self._memory)
        return {
            "inputs": _entries(self._inputs, described.inputs),
            "outputs": _entries(self._outputs, described.outputs),
            "arena_bytes": described.arena_bytes,
        }

    def kernels(self, shapes: Shapes) -> list[dict[str, Any]]:
        self.describe(shapes)
        kernels = []
        for kernel in self._kernels:
            flops, read, written, *shape = (self._memory[word] for word in kernel["words"])
            done = kernel["done_flops"] * flops // max(kernel["flops"], 1)  # as if its tiles were as full as typically
            counts = {"flops": flops, "done_flops": done, "read_bytes": read, "written_bytes": written}
            kernels.append({**kernel, **counts, "shape": shape})
        return kernels

    def takes(self, shapes: Shapes) -> bool:
        try:
            return not self._status(self._named(shapes))
        except ArgumentError:
            return False

    def rounded_up(self, shapes: Shapes) -> Shapes:
        """The nearest shapes that work and are nowhere smaller."""
        sizes = self._named(shapes)
        if self._status(sizes) == BAD_SIZE:
            grown = (
                {name: self._above(others, name, sizes[name]) for name in names}
                for others, names in self._blamed(sizes)
            )
            whole = ({**sizes, **{name: size for name, size in each.items() if size}} for each in grown)
            sizes = next((each for each in whole if not self._status(each)), sizes)
        if self._status(sizes):
            raise self._refusal(sizes)
        return self._shapes(sizes)

    def _named(self, shapes: Shapes) -> Sizes:
        sizes: dict[str, int] = {}
        for port, shape in zip(self._inputs, shapes, strict=True):
            if not fits(shape, port["open_shape"]):
                raise wrong_shape(port["name"], shape, port["open_shape"])
            for axis, (size, name) in enumerate(zip(shape, port["open_shape"])):
                if isinstance(name, str) and sizes.setdefault(name, size) != size:
                    raise ArgumentError(
                        f"{name} is one size, and it is {sizes[name]} on {self._place(name)} but {size} on axis {axis} "
                        f"of input {port['name']!r}; give arrays that agree, or compile with a name for each"
                    )
        return sizes

    def _shapes(self, sizes: Sizes) -> Shapes:
        return tuple(
            tuple(sizes[size] if isinstance(size, str) else size for size in port["open_shape"])
            for port in self._inputs
        )

    def _status(self, sizes: Sizes) -> int:
        for name, shape, axis in self._axes:
            shape[axis] = max(0, min(sizes[name], 1 << 62))  # ctypes would wrap it round
        status: int = self._describe(self._tensors, self._memory, self._bytes, self._unmet)
        return status

    def _refusal(self, sizes: Sizes) -> ArgumentError:
        given = " and ".join(
            f"input {port['name']!r} has shape {shape}"
            for port, shape in zip(self._inputs, self._shapes(sizes))
            if list(port["open_shape"]) != list(shape)
        )
        if self._status(sizes) != BAD_SIZE:
            return ArgumentError(
                f"{given}, with which a tensor of the network would pass the limit of {1 << 36:,} elements; "
                "give a smaller input, or use `voxc segment` or sliding_window with a window"
            )
        refused = f"{given}, which the network cannot take, since {self._reasons[self._unmet[0]]}"
        for others, names in self._blamed(sizes):
            nearest = {name: self._nearest(others, name, sizes[name]) for name in names}
            if all(nearest.values()) and not self._status({**sizes, **{name: nearest[name][0] for name in names}}):
                return ArgumentError("; ".join([refused, *(self._advice(n, sizes[n], nearest[n]) for n in names)]))
        typical = " and ".join(map(format_shape, self._shapes(self._typical)))
        return ArgumentError(f"{refused}; no size nearby was found to work, but its typical {typical} works")

    def _blamed(self, sizes: Sizes) -> Iterable[tuple[Sizes, list[str]]]:
        """Guesses at the names to change, each with the sizes beside which to try them.

        As a rule every axis has its own requirements. Where some are tied, one is changed to suit the others.
        """
        alone = [name for name in sizes if self._status({**self._typical, name: sizes[name]})]
        if not self._status({**sizes, **{name: self._typical[name] for name in alone}}) and len(alone) > 1:
            yield from ((sizes, [name]) for name in reversed(alone))
            yield self._typical, alone
        else:
            yield from ((sizes, [name]) for name in dict.fromkeys([*alone, *reversed(list(sizes))]))

    def _nearest(self, others: Sizes, name: str, size: int) -> list[int]:
        below = self._first_that_works(others, name, range(size - 1, 0, -1))
        return [each for each in (below, self._above(others, name, size)) if each]

    def _above(self, others: Sizes, name: str, size: int) -> int | None:
        return self._first_that_works(others, name, range(max(size, 1), max(size, self._typical[name]) + _BEYOND + 1))

    def _first_that_works(self, others: Sizes, name: str, candidates: range) -> int | None:
        tried = itertools.islice(candidates, _MOST_TRIES)
        return next((size for size in tried if not self._status({**others, name: size})), None)

    def _advice(self, name: str, size: int, nearest: Sequence[int]) -> str:
        works = "sizes that work are {} and {}" if len(nearest) > 1 else "size that works is {}"
        return f"{name}, {self._place(name)}, is {size}, and the nearest {works.format(*nearest)}"

    def _place(self, name: str) -> str:
        port = next(port for port in self._inputs if name in port["open_shape"])
        return f"axis {port['open_shape'].index(name)} of input {port['name']!r}"


def _entries(ports: Sequence[PortEntry], tensors: Any) -> list[PortEntry]:
    return [
        {
            "name": port["name"],
            "dtype": port["dtype"],
            "shape": own.shape[: own.ndim],
            "strides": own.strides[: own.ndim],
        }
        for port, own in zip(ports, tensors[: len(ports)])
    ]
