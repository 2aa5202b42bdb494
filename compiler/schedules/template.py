"""What every template declares, and the arithmetic of tiles."""

import abc
import dataclasses
import random
from collections.abc import Iterable, Sequence
from types import UnionType
from typing import Any, ClassVar, Generic, Self

from typing_extensions import TypeVar

from ..ir.kernel import Kernel, KernelOperator, arithmetic_dtype, item_bytes
from ..ir.layers import Layer, Templated
from ..ir.sizes import Size, typical
from ..target import Device
from .layouts import Layouts
from .packing import PackedFormat

_Device = TypeVar("_Device", bound=Device, default=Any)
_Kernel = TypeVar("_Kernel", bound=Templated, default=Any)


class Template(abc.ABC, Generic[_Device, _Kernel]):
    """A subclass is a frozen dataclass whose fields are its knobs. Only its back end's listing names it.

    Only `refusal`, `fits_one_size`, `for_open_sizes`, `schedule` and `packed_format` meet open sizes. The other methods
    get the typical kernel.
    """

    name: ClassVar[str]
    computes: ClassVar[type[KernelOperator | Layer] | UnionType]
    is_direct: ClassVar[bool] = True  # each output is the plain formula of its own inputs
    gathers_statistics: ClassVar[bool] = False
    expands: ClassVar[bool] = False  # it computes the kernels that have an expansion, and no others
    pools: ClassVar[bool] = False  # it can take the maxima of a kernel's `pool`
    prepares_cheaply: ClassVar[bool] = False  # a short prologue costs it less than a pass over its source would
    extends_padding: ClassVar[bool] = False  # it reads a convolution's padding in any mode, and not only zeros
    wants_phases_apart: ClassVar[bool] = False  # a large transposed layer is faster as a kernel for each phase
    takes_any_count: ClassVar[bool] = False  # a knob that is a number may be any from 1 to its largest choice

    @classmethod
    def refusal(cls, kernel: _Kernel, target: _Device) -> str | None:
        """Why no choice of knobs can compute this kernel."""
        if not isinstance(kernel.operator, cls.computes):
            return "it is for another operator"
        if kernel.norm and not cls.gathers_statistics:
            return "it gathers no statistics"
        if getattr(kernel.operator, "padding_mode", "zeros") != "zeros" and not cls.extends_padding:
            return "it pads only with zeros"
        if getattr(kernel, "pool", None) and not cls.pools:
            return "it joins no pooling"
        if cls.expands != ("expansion" in kernel.views):
            return "it needs a pointwise layer before it" if cls.expands else "it joins no pointwise layer"
        return cls.objection(kernel, target)

    @classmethod
    def objection(cls, kernel: _Kernel, target: _Device) -> str | None:
        """A reason to refuse a kernel that is of its kind."""
        return None

    @classmethod
    def suits(cls, kernel: _Kernel, target: _Device) -> bool:
        """Whether it might be the fastest, and so is worth a trial."""
        return True

    @staticmethod
    def layouts(kernel: Kernel, target: Device) -> Layouts:
        """Those worth a copy, where the kernel's are not yet settled. None leaves it to the templates listed later."""
        return None

    @classmethod
    def precedence(cls, kernel: _Kernel, target: _Device) -> int:
        """Estimates leave out the cost of gathering lanes, so a default compares only those of the highest."""
        return 0

    @classmethod
    @abc.abstractmethod
    def space(cls, kernel: _Kernel, target: _Device) -> dict[str, Sequence[Any]]:
        """The choices for each knob."""

    @classmethod
    @abc.abstractmethod
    def default(cls, kernel: _Kernel, target: _Device) -> Self: ...

    @classmethod
    def best(cls, candidates: Iterable[Self], kernel: _Kernel, target: _Device) -> Self:
        legal = (knobs for knobs in dict.fromkeys(candidates) if knobs.is_legal(kernel, target))
        return min(legal, key=lambda knobs: knobs.cycles(kernel, target))

    @classmethod
    def contenders(cls, kernel: _Kernel, target: _Device, rng: random.Random) -> list[Self]:
        """Knobs that would be the default if the estimates were a little different."""
        return []

    def fits_one_size(self, kernel: _Kernel) -> bool:
        """Whether the kernel is open, and the best knobs for its typical sizes may be poor at others."""
        return False

    def for_open_sizes(self, kernel: _Kernel, target: _Device) -> "Template":
        """What to take in place of a default that `fits_one_size`."""
        return self

    def with_each_tile(self, kernel: _Kernel, target: _Device) -> list[Self]:
        """These knobs with each choice of Winograd's tile, legal or not. There are none for a direct sum."""
        tiles = () if self.is_direct else self.space(kernel, target).get("tile", ())
        return [dataclasses.replace(self, tile=tile) for tile in tiles]  # type: ignore[type-var]

    def is_legal(self, kernel: _Kernel, target: _Device) -> bool:
        """Whether these knobs go together."""
        return True

    def cycles(self, kernel: _Kernel, target: _Device) -> float:
        """Good enough to rank knobs and templates. It is 0 for one that has no rival."""
        return 0

    def done_flops(self, kernel: _Kernel, target: _Device) -> int:
        """Two for each multiply-add that its product performs, wasted ones included. It is 0 where that is unknown."""
        return kernel.flops if self.is_direct else 0

    @abc.abstractmethod
    def schedule(self, kernel: _Kernel, target: _Device) -> Any:
        """The scheduled function."""

    def packed_format(self, kernel: _Kernel, target: _Device) -> PackedFormat:
        """The form in which `schedule` reads the weights."""
        raise NotImplementedError(f"{self.name} has no weights")

    def features(self, kernel: _Kernel, target: _Device) -> dict[str, float]:
        """What a tuner's cost model sees besides the knobs."""
        return {}

    @property
    def knobs(self) -> dict[str, Any]:
        """Less those at their fields' defaults, so that a new knob leaves older records as they were."""
        assert dataclasses.is_dataclass(self)
        values = ((own, getattr(self, own.name)) for own in dataclasses.fields(self))
        return {own.name: value for own, value in values if repr(value) != repr(own.default)}


def element_bytes(kernel: Kernel) -> int:
    return item_bytes(arithmetic_dtype(kernel.dtype))


def lanes_of(kernel: Kernel, target: Device) -> int:
    return target.vector_bytes // element_bytes(kernel)


def lanes_along(size: int, widest: int) -> int:
    """An open axis takes half of its typical size at most, since a call that is shorter than a vector is slow."""
    if isinstance(size, Size):
        return min(widest, max(1 << typical(size).bit_length() >> 2, 4))
    return min(widest, size)


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def even_part(size: int, most: int) -> int:
    """The size of the parts when `size` is cut, as evenly as can be, into parts of at most `most`."""
    return ceil_div(size, ceil_div(size, max(most, 1)))


def divisor(size: int, most: int) -> int:
    return max(part for part in range(1, max(most, 1) + 1) if size % part == 0)
