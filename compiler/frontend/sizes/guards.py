"""Keeps PyTorch from testing open sizes where the answer changes no value, since each test becomes a requirement."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..pytorch import private
from ..pytorch.decompositions import affine_grid, aten
from . import pooling, products
from .refusals import NeedsFixedSize
from .symbols import place_of

# A mode sees only the outermost call, and these make the calls that matter.
_MADE_OF_OTHERS = ("multi_head_attention_forward", "lp_pool1d", "lp_pool2d", "lp_pool3d")


def _ways_to_call(name: str) -> list[Any]:
    """The function, the method and the operator of this name, as far as PyTorch has them."""
    found = [getattr(owner, name, None) for owner in (functional, torch, Tensor, aten)]
    return [each for each in (*found, getattr(aten, name).default) if each is not None]


_BY_NAME: dict[str, Callable[..., Any]] = {
    "linear": products.linear,
    "matmul": products.matmul,
    "einsum": products.einsum,
    **{f"avg_pool{rank}d": functools.partial(pooling.average, rank) for rank in (1, 2, 3)},
    **{f"max_pool{rank}d": functools.partial(pooling.maximum, rank) for rank in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": functools.partial(pooling.adaptive_average, rank) for rank in (2, 3)},
}
# For a function of PyTorch's, one that keeps sizes open. It gives None for a call that it leaves to PyTorch.
_STAND_INS = {function: stand_in for name, stand_in in _BY_NAME.items() for function in _ways_to_call(name)} | {
    # The operators of these names give indices too.
    getattr(functional, f"adaptive_max_pool{rank}d"): functools.partial(pooling.adaptive_maximum, rank)
    for rank in (1, 2, 3)
}


class ChangedAfterReshape(NeedsFixedSize):
    """A reshape was traced as a copy, and a change in place then made it matter whether it is one."""


@contextlib.contextmanager
def keeping_sizes_open(reshapes_copy: bool) -> Iterator[None]:
    """PyTorch then takes the path that is right for any size, and not a shorter one for a size of 1.

    Whether a reshape is a view depends on the sizes too. With `reshapes_copy` it is a copy wherever that is in doubt.
    """
    with (
        private.shape_settings.patch(backed_size_oblivious=True),
        private.with_fake_results(functools.partial(_unguarded_copies, private.fake_results)),
        _FewerGuards(reshapes_copy) as mode,
    ):
        yield
    mode.guard_changed_copies()


def _unguarded_copies(fake_results: Any, mode: Any, operator: Any, *arguments: Any) -> Any:
    """A copy, or a write to a slice, tests each size and stride for overlap. Its result has its first input's shape."""
    is_copy = operator in (aten.copy.default, aten.copy_.default, aten.slice_scatter.default) and mode.shape_env
    with mode.shape_env.suppress_guards() if is_copy else contextlib.nullcontext():
        return fake_results(mode, operator, *arguments)


class _Copy(NamedTuple):
    source: Tensor
    copy: Tensor
    changes: int  # that the two had had in place, when it was made
    memory_format: Any
    is_for_reshape: bool


def _changes(*tensors: Tensor) -> int:
    return sum(map(private.version, tensors))


class _FewerGuards(TorchFunctionMode):
    def __init__(self, reshapes_copy: bool) -> None:
        super().__init__()
        self._reshapes = ("reshape", "reshape_as", "flatten") if reshapes_copy else ()
        self._checked = 0  # of the guards
        self._copies: list[_Copy] = []

    def _check_still_open(self, sizes: Sequence[torch.SymInt]) -> None:
        """The rest of the trace would be in vain, and may take minutes."""
        guards = private.environment(sizes[0]).guards
        for guard in guards[self._checked :]:
            is_rounded = re.match(r"Eq\((Ceil|Floor|Trunc)ToInt", str(guard.expr)) and guard.expr.rhs.is_number
            if is_rounded and (place := place_of(guard)):
                raise NeedsFixedSize(f"the model turns an open size into a plain number{place}")
        self._checked = len(guards)

    def _contiguous(self, x: Tensor, memory_format: Any = torch.contiguous_format, for_reshape: bool = False) -> Tensor:
        """A copy, unless x is in that layout at every size."""
        if private.is_contiguous_or_false(x, memory_format=memory_format):
            # It stays in the trace, since x may get another layout when the operators are decomposed.
            return aten.contiguous.default(x, memory_format=memory_format)  # type: ignore[no-any-return]
        copy = x.clone(memory_format=memory_format)
        self._copies.append(_Copy(x, copy, _changes(x, copy), memory_format, for_reshape))
        return copy

    def guard_changed_copies(self) -> None:
        """At some sizes PyTorch would have made no copy, which shows only if either is then changed in place."""
        changed = [each for each in self._copies if _changes(each.source, each.copy) != each.changes]
        if any(each.is_for_reshape for each in changed):
            raise ChangedAfterReshape("a tensor is changed in place after a reshape that copies only at some sizes")
        if any(each.source.is_contiguous(memory_format=each.memory_format) for each in changed):
            raise NeedsFixedSize("a tensor is changed in place after a .contiguous() that copies only at some sizes")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").partition(".")[0], kwargs or {}
        if name in ("__getitem__", "__setitem__", "slice", "narrow", "select"):
            _settle_signs((args, kwargs))
        if name == "affine_grid":  # PyTorch's would turn its sizes into ints
            return affine_grid(*args, **kwargs)
        is_open = any(map(_open_sizes, private.pytree.tree_leaves((args, kwargs))))
        if is_open and name in _MADE_OF_OTHERS:
            with self:
                return private.body_of(function)(*args, **kwargs)
        if is_open and function in _STAND_INS and (result := _stand_in(function, args, kwargs)) is not None:
            return result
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
        if name in self._reshapes:
            return function(self._contiguous(x, for_reshape=True), *others, **kwargs)
        # The tests in these choose among PyTorch's kernels. The importer finds for itself which sizes they take.
        is_plain = re.fullmatch(r"copy_?|_convolution_mode|conv(olution|(_transpose)?\dd)", name)
        with private.environment(_open_sizes(x)[0]).suppress_guards() if is_plain else contextlib.nullcontext():
            return function(*args, **kwargs)


def _stand_in(function: Any, args: Any, kwargs: Any) -> Any:
    """None also for arguments that the stand-in does not have, such as `out`."""
    try:
        inspect.signature(_STAND_INS[function]).bind(*args, **kwargs)
    except TypeError:
        return None
    return _STAND_INS[function](*args, **kwargs)


def _open_sizes(x: Any) -> list[Any]:
    return [size for size in x.shape if isinstance(size, torch.SymInt)] if isinstance(x, Tensor) else []


def _is_plain_write(index: Any, value: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    is_view = all(each is None or each is ... or type(each) in (slice, int, torch.SymInt) for each in parts)
    return is_view and isinstance(value, Tensor)


def _settle_signs(arguments: Any) -> None:
    """A negative position counts from the end. With no test of its sign, a slice would have an unknown size."""
    for each in private.pytree.tree_leaves(arguments):
        for position in (each.start, each.stop) if isinstance(each, slice) else (each,):
            if isinstance(position, torch.SymInt) and not private.free_unbacked_symbols(position):
                bool(position >= 0)
