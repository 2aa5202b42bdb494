"""Keeps PyTorch from testing open sizes where the answer changes no value, since each test becomes a requirement."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._prims_common import is_contiguous_for_memory_format_or_false
from torch._subclasses import fake_impls
from torch.fx.experimental import _config as shape_settings
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from voxc_runtime import VoxcError

from ..pytorch.decompositions import affine_grid, aten
from .symbols import FIX_IT, place_of

_RUN_ON_METADATA = fake_impls.run_and_return_new_tensor_of_input_device


@contextlib.contextmanager
def keeping_sizes_open() -> Iterator[None]:
    """PyTorch then takes the path that is right for any size, and not a shorter one for a size of 1."""
    with (
        shape_settings.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        mock.patch.object(fake_impls, _RUN_ON_METADATA.__name__, _run_on_metadata),
        _FewerGuards() as mode,
    ):
        yield
    mode.guard_changed_copies()


def _run_on_metadata(mode: Any, operator: Any, *arguments: Any) -> Any:
    """A copy, or a write to a slice, tests each size and stride for overlap. Its result has its first input's shape."""
    is_copy = operator in (aten.copy.default, aten.copy_.default, aten.slice_scatter.default) and mode.shape_env
    with mode.shape_env.suppress_guards() if is_copy else contextlib.nullcontext():
        return _RUN_ON_METADATA(mode, operator, *arguments)


class _FewerGuards(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._checked = 0  # of the guards
        self._copies: list[tuple[Tensor, Tensor, int, Any]] = []

    def _check_still_open(self, sizes: Sequence[torch.SymInt]) -> None:
        """The rest of the trace would be in vain, and may take minutes."""
        guards = sizes[0].node.shape_env.guards
        for guard in guards[self._checked :]:
            is_rounded = re.match(r"Eq\((Ceil|Floor|Trunc)ToInt", str(guard.expr)) and guard.expr.rhs.is_number
            if is_rounded and (place := place_of(guard)):
                raise VoxcError(f"the model turns an open size into a plain number{place}; {FIX_IT}")
        self._checked = len(guards)

    def _contiguous(self, x: Tensor, memory_format: Any = torch.contiguous_format) -> Tensor:
        """A copy, unless x is in that layout at every size."""
        if is_contiguous_for_memory_format_or_false(x, memory_format=memory_format):
            return x
        copy = x.clone(memory_format=memory_format)
        self._copies.append((x, copy, x._version + copy._version, memory_format))
        return copy

    def guard_changed_copies(self) -> None:
        """At some sizes PyTorch would have made no copy, which shows only if either is then changed in place."""
        for x, copy, version, memory_format in self._copies:
            if x._version + copy._version != version and x.is_contiguous(memory_format=memory_format):
                raise VoxcError(
                    f"a tensor is changed in place after a .contiguous() that copies only at some sizes; {FIX_IT}"
                )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").partition(".")[0], kwargs or {}
        if name in ("__getitem__", "__setitem__", "slice", "narrow", "select"):
            _settle_signs((args, kwargs))
        if name == "affine_grid":  # PyTorch's would turn its sizes into ints
            return affine_grid(*args, **kwargs)
        if not args or not _open_sizes(args[0]):
            return function(*args, **kwargs)
        x, *others = args
        self._check_still_open(_open_sizes(x))
        if name == "__setitem__" and _is_plain_write(*others) and others[1].dim() <= (part := x[others[0]]).dim():
            # PyTorch would first test whether the value has leading unit axes.
            self.__torch_function__(Tensor.copy_, types, (part, others[1].expand(part.shape)))
            return None
        if name == "contiguous" and not others:
            return self._contiguous(x, **kwargs)
        if name in ("adaptive_avg_pool2d", "adaptive_avg_pool3d") and others:
            return _adaptive_average(x, int(name[-2]), others[0])
        # The tests in these choose among PyTorch's kernels. The importer finds for itself which sizes they take.
        is_plain = re.fullmatch(r"copy_?|conv(olution|(_transpose)?\dd)", name)
        with _open_sizes(x)[0].node.shape_env.suppress_guards() if is_plain else contextlib.nullcontext():
            return function(*args, **kwargs)


def _open_sizes(x: Any) -> list[Any]:
    return [size for size in x.shape if isinstance(size, torch.SymInt)] if isinstance(x, Tensor) else []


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
