"""The frozen description of one kernel: an operator, what is fused around it, and its layouts."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .operators import Convolution, Norm, NormGradients, Pooling, Shape, WeightGradient
from .precision import Precision
from .scalar import COPY, Elementwise
from .sizes import is_open, smaller
from .view import View


def arithmetic_dtype(storage: str) -> str:
    return "float32" if storage in ("float16", "bfloat16") else storage


@dataclass(frozen=True)
class Applied:
    """A prologue or an epilogue. The expression's first input is the kernel's own value, and the rest its operands."""

    expression: Elementwise = COPY
    operands: tuple[View, ...] = ()  # broadcast to the tensor that it applies to

    def __len__(self) -> int:
        return len(self.expression.steps)


@dataclass(frozen=True)
class Phases:
    """Along one axis, the outputs of a transposed convolution that one stride-1 convolution gives.

    Its output q of phase p lands at `start + q * step + p`, and its tap j is the weights' tap
    `first_tap + j * tap_step + p`. The defaults describe an ordinary convolution.
    """

    count: int = 1
    start: int = 0
    step: int = 1
    first_tap: int = 0
    tap_step: int = 1


@dataclass(frozen=True)
class Copy:
    """The source as it is, for the epilogue to work on. With no source it is zeros."""


@dataclass(frozen=True)
class Moments:
    """No result: only the statistics of the source, for the kernel's norm."""


KernelOperator = Convolution | WeightGradient | Pooling | Norm | NormGradients | Copy | Moments


class Signature(NamedTuple):
    """A kernel's arguments, by name and in order. Its code gets the weights packed."""

    reads: dict[str, View]
    writes: dict[str, View]


@dataclass(frozen=True)
class Kernel:
    """Views are 5D."""

    operator: KernelOperator
    source: View | None
    result: View | None
    weights: View | None = None  # as given, but seen as (groups, filters, channels, D, H, W)
    prologue: Applied = Applied()
    epilogue: Applied = Applied()
    norm: Norm | None = None  # whose statistics are gathered on the way
    phases: tuple[Phases, ...] = (Phases(),) * 3
    gradient: View | None = None  # of the output of the operator whose gradient this is
    constant_weights: bool = True  # if not, they are packed on every call, and their size counts
    blind_filter: bool = False  # a filter has next to no weight on the border taps, so only a plain sum keeps it level
    # The weights, as (channels, filters, 1, 1, 1), of a pointwise layer between the source and the prologue.
    expansion: View | None = None
    precision: Precision | None = None  # the least that its product may have; None asks for that of its source's dtype
    affine_dtype: str | None = None  # of the norm's scale and bias, where it is not `dtype`
    pool: Pooling | None = None  # a max pooling between the epilogue and the result, whose windows lie side by side

    @functools.cached_property
    def signature(self) -> Signature:
        operator, whole = self.operator, self.result or self.source
        assert whole
        reads = {name: view for name, view in self.views.items() if name != "result"}
        writes = {"result": self.result} if self.result else {}
        for name, applied in (("prologue", self.prologue), ("epilogue", self.epilogue)):
            reads |= {f"{name}{number}": view for number, view in enumerate(applied.operands)}
        usual = whole.dtype if self.norm else arithmetic_dtype(whole.dtype)
        by_channel = View.planar(whole.shape[1:2], self.affine_dtype or usual)
        if self.norm:
            term = View.planar(whole.shape[:2], arithmetic_dtype(whole.dtype))
            reads |= {"scale": by_channel, "bias": by_channel}
            writes |= {"mean": term, "factor": term, "shift": term}
        elif isinstance(operator, Norm):
            reads |= dict.fromkeys(
                ["scale", "bias", *["running_mean", "running_variance"] * operator.running], by_channel
            )
            writes |= dict.fromkeys(("mean", "variance"), View.planar(operator.sets(whole.shape), "float64"))
        elif isinstance(operator, NormGradients):
            statistic = View.planar(operator.norm.sets(whole.shape), "float64")
            reads |= {"mean": statistic, "variance": statistic, "scale": by_channel, "bias": by_channel}
            writes |= {name: by_channel for name, wanted in zip(("of_scale", "of_bias"), operator.wanted[1:]) if wanted}
        return Signature(reads, writes)

    @property
    def views(self) -> dict[str, View]:
        """Those of the operator itself."""
        own = {"source": self.source, "result": self.result, "weights": self.weights, "gradient": self.gradient}
        return {name: view for name, view in (own | {"expansion": self.expansion}).items() if view}

    @property
    def convolution(self) -> Convolution:
        convolution = self.operator.convolution if isinstance(self.operator, WeightGradient) else self.operator
        assert isinstance(convolution, Convolution)
        return convolution

    @property
    def pooling(self) -> Pooling:
        assert isinstance(self.operator, Pooling)
        return self.operator

    @property
    def finished_volume(self) -> Shape:
        """That which the epilogue sees: the result's, or as much as its pooling reads."""
        assert self.result
        if not self.pool:
            return self.result.shape[2:]
        return tuple(map(smaller, self.pool.volume, map(operator.mul, self.pool.out_volume, self.pool.kernel)))

    def apart(self) -> list["Kernel"]:
        """The kernel, and its pooling if it has one."""
        if not self.pool:
            return [self]
        between = View.channels_last(self.pool.input_shape, self.dtype)
        return [replace(self, result=between, pool=None), Kernel(self.pool, between, self.result)]

    @property
    def flops(self) -> int:
        """Of the plain formula, where there is a useful count."""
        is_product = isinstance(self.operator, Convolution | WeightGradient)
        expanding = 2 * math.prod(self.convolution.input_shape) * self.expansion.shape[0] if self.expansion else 0
        return self.convolution.flops * self.phase_count + expanding if is_product else 0

    @functools.cached_property
    def is_level(self) -> bool:
        """Whether a constant input gives a constant channel. All of that channel's voxels then need the same bits,
        since a norm would find no variance but their rounding, and scale that up."""
        convolution = self.convolution
        if is_open(convolution.volume):  # any one axis may be so short that its border is all there is
            return not all(any(own) for own in convolution.border_taps if len(own) > 1)
        return not any(map(any, convolution.border_taps))

    @property
    def dtype(self) -> str:
        view = self.result or self.source
        assert view
        return view.dtype

    @property
    def phase_counts(self) -> tuple[int, ...]:
        return tuple(axis.count for axis in self.phases)

    @property
    def phase_count(self) -> int:
        return math.prod(self.phase_counts)

    def with_norm(self, norm: Norm, affine_dtype: str) -> "Kernel":
        return replace(self, norm=norm, affine_dtype=None if affine_dtype == self.dtype else affine_dtype)

    def with_views(self, change: Callable[[View], View]) -> "Kernel":
        prologue, epilogue = (
            Applied(own.expression, tuple(map(change, own.operands))) for own in (self.prologue, self.epilogue)
        )
        views: dict[str, Any] = {name: change(view) for name, view in self.views.items()}
        return replace(self, prologue=prologue, epilogue=epilogue, **views)

    def as_bits(self) -> "Kernel":
        """A plain copy is the same for every dtype of one size."""
        if not isinstance(self.operator, Copy) or self.epilogue or (self.source and self.source.dtype != self.dtype):
            return self
        return self.with_views(lambda view: replace(view, dtype=f"uint{8 * item_bytes(view.dtype)}"))

    def bare(self) -> "Kernel":
        """The operator with nothing fused around it, on whole tensors in the same layouts."""
        alone = replace(
            self.apart()[0], prologue=Applied(), epilogue=Applied(), norm=None, affine_dtype=None, blind_filter=False
        )
        return alone.as_bits().with_views(
            lambda view: (View.channels_last if view.is_channels_last else View.planar)(view.shape, view.dtype)
        )

    def flattened(self) -> "Kernel":
        """With the whole volume as one row, if voxels are independent of each other and evenly spaced."""
        operator = self.operator
        if isinstance(operator, Pooling | WeightGradient) or self.phases != Kernel.phases:
            return self
        if isinstance(operator, Convolution):
            if {*operator.kernel, *operator.stride} != {1} or any(operator.before + operator.after):
                return self
            operator = replace(operator, volume=(1, 1, math.prod(operator.volume)))
        rows = {
            view: _as_row(view) for view in itertools.chain(*map(dict.values, self.signature)) if len(view.shape) == 5
        }
        if not all(rows.values()):
            return self
        return replace(self.with_views(lambda view: rows.get(view) or view), operator=operator)


def item_bytes(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def _as_row(view: View) -> View | None:
    volume, strides = view.shape[2:], view.strides[2:]
    step = next((stride for size, stride in zip(volume[::-1], strides[::-1]) if size not in (0, 1)), 1)
    even = View(volume, tuple(step * stride for stride in View.planar(volume, view.dtype).strides), view.dtype)
    if not even.same_order(View(volume, strides, view.dtype)):
        return None
    return View((*view.shape[:2], 1, 1, math.prod(volume)), (*view.strides[:2], 0, 0, step), view.dtype)
