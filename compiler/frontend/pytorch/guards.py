"""Keeps PyTorch from testing open sizes where the answer changes no value, since each test becomes a requirement."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_settings
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree


@contextlib.contextmanager
def keeping_sizes_open() -> Iterator[None]:
    """PyTorch then takes the path that is right for any size, and not a shorter one for a size of 1."""
    with shape_settings.patch(backed_size_oblivious=True), _FewerGuards():  # type: ignore[attr-defined]
        yield


class _FewerGuards(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").partition(".")[0], kwargs or {}
        if name in ("__getitem__", "__setitem__", "slice", "narrow", "select"):
            _settle_signs((args, kwargs))
        if not args or not _open_sizes(args[0]):
            return function(*args, **kwargs)
        x, *others = args
        if name == "__setitem__" and _is_plain_write(*others) and others[1].dim() <= (part := x[others[0]]).dim():
            _copy(part, others[1])  # PyTorch would first test whether the value has leading unit axes
            return None
        if name == "copy_" and others and isinstance(others[0], Tensor):
            return _copy(x, others[0])
        if name in ("adaptive_avg_pool2d", "adaptive_avg_pool3d") and others:
            return _adaptive_average(x, int(name[-2]), others[0])
        # A convolution's tests choose among PyTorch's kernels. The importer finds for itself which sizes it takes.
        with _unguarded(x) if re.fullmatch(r"conv(olution|(_transpose)?\dd)", name) else contextlib.nullcontext():
            return function(*args, **kwargs)


def _open_sizes(x: Any) -> list[torch.SymInt]:
    return [size for size in x.shape if isinstance(size, torch.SymInt)] if isinstance(x, Tensor) else []


def _unguarded(x: Tensor) -> Any:
    sizes = _open_sizes(x)
    return sizes[0].node.shape_env.suppress_guards() if sizes else contextlib.nullcontext()


def _copy(x: Tensor, source: Tensor) -> Tensor:
    """Once the shapes agree, all that is tested is whether x overlaps itself."""
    source = source.expand(x.shape)
    with _unguarded(x):
        return x.copy_(source)


def _is_plain_write(index: Any, value: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    is_view = all(each is None or each is ... or type(each) in (slice, int, torch.SymInt) for each in parts)
    return is_view and isinstance(value, Tensor)


def _adaptive_average(x: Tensor, rank: int, size: Any) -> Any:
    """PyTorch would test whether the result is one cell, and if so the layout, for the strides of its unit axes."""
    given = size if isinstance(size, Sequence) else [size] * rank
    sizes = [own if wanted is None else wanted for wanted, own in zip(given, x.shape[-rank:], strict=True)]
    if all(isinstance(each, int) and each == 1 for each in sizes):
        return x.mean(tuple(range(-rank, 0)), keepdim=True)
    return getattr(torch.ops.aten, f"_adaptive_avg_pool{rank}d")(x, sizes)


def _settle_signs(arguments: Any) -> None:
    """A negative position counts from the end. With no test of its sign, a slice would have an unknown size."""
    for each in pytree.tree_leaves(arguments):
        for position in (each.start, each.stop) if isinstance(each, slice) else (each,):
            if isinstance(position, torch.SymInt) and not free_unbacked_symbols(position):
                bool(position >= 0)
