"""Finds the sizes that satisfy a model's requirements, by trying them, and writes a name in a form that shows them.

A U-Net with four halvings needs D to be a multiple of 16. With D standing as `16 * (D // 16)`, the shapes that meet at
its skip connections are equal as polynomials, so its graph is the same as that of a fixed shape.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from ...ir.sizes import Atom, Named, Requirement, Size, assuming, atoms, bounds, larger, smaller, typical

Integers = npt.NDArray[np.int64]

_LONGEST = 1 << 14  # of the sizes that are tried, unless the typical one is near it
_MOST_COMBINATIONS = 1 << 18
_MOST_TRIED = 1 << 22


def names_in(size: int) -> set[str]:
    return {atom.name for atom in atoms(size) if isinstance(atom, Named)}


def is_certain(requirement: Requirement) -> bool:
    least, most = bounds(requirement.size)
    return least == most == 0 if requirement.kind == "zero" else least > 0


def substituted(requirements: Iterable[Requirement], names: Mapping[str, int]) -> list[Requirement]:
    """With these in place of the names, and without those that then always hold."""

    @functools.cache
    def of_atom(atom: Atom) -> int:
        if isinstance(atom, Named):
            return names[atom.name]
        a, b = of_size(atom.a), of_size(atom.b)
        if atom.function != "//":
            return (smaller if atom.function == "min" else larger)(a, b)
        return assuming(a, atom.least, atom.most) if atom.b == 1 else a // b if b else 0

    def of_size(size: int) -> int:
        if not isinstance(size, Size):
            return size
        return sum(coefficient * math.prod(map(of_atom, own)) for own, coefficient in size.terms.items())

    changed = (dataclasses.replace(each, size=of_size(each.size)) for each in requirements)
    return list(dict.fromkeys(each for each in changed if not is_certain(each)))


class Trial:
    """Many values of each name at once, in arrays that broadcast."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self._atoms = values, dict[Atom, Integers]()

    def value(self, size: int) -> Any:
        if not isinstance(size, Size):
            return size
        return sum(coefficient * math.prod(map(self._atom, own)) for own, coefficient in size.terms.items())

    def holds(self, requirement: Requirement) -> Any:
        value = self.value(requirement.size)
        return value == 0 if requirement.kind == "zero" else value > 0

    def all_hold(self, requirements: Iterable[Requirement]) -> npt.NDArray[np.bool_]:
        everywhere = np.ones(np.broadcast_shapes(*map(np.shape, self._values.values())), bool)
        return functools.reduce(np.logical_and, map(self.holds, requirements), everywhere)

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Named):
            return self._values[atom.name]
        if atom not in self._atoms:
            function = {"//": np.floor_divide, "min": np.minimum, "max": np.maximum}[atom.function]
            with np.errstate(divide="ignore"):
                self._atoms[atom] = function(self.value(atom.a), self.value(atom.b))
        return self._atoms[atom]


@dataclasses.dataclass(frozen=True)
class Choices:
    """The values of one name that satisfy the requirements on it alone."""

    name: str
    requirements: Sequence[Requirement]  # those that refuse some value
    values: Integers
    tried: int  # up to here

    @classmethod
    def of(cls, name: str, requirements: Iterable[Requirement], near: int) -> "Choices":
        tried = np.arange(1, min(max(_LONGEST, 4 * near), _MOST_TRIED) + 1)
        trial, alone = Trial({name: tried}), [each for each in requirements if names_in(each.size) == {name}]
        binding = [each for each in alone if not trial.holds(each).all()]
        return cls(name, binding, tried[trial.all_hold(binding)], len(tried))

    def nearest(self, size: int, count: int) -> Integers:
        """The larger comes first where two are as near."""
        return self.values[np.argsort(np.abs(self.values - size - 0.25))[:count]]

    def form(self, name: int) -> tuple[int, list[Requirement]]:
        """What equals `name`, which is this one's `Size`, at each of the values, and the requirements that say so."""
        if not self.requirements or not len(self.values):
            return name, []
        step, first, spread = self._pattern()
        steps, remainder = divmod(name - first, step)
        least = (int(self.values[0]) - first) // step
        # The requirements that it came from go first and name their nodes, so these are seldom the ones to refuse.
        reason = self.requirements[-1].reason
        own = [
            Requirement(steps - least + 1, "positive", reason),
            Requirement(spread + 1 - remainder, "positive", reason)
            if spread
            else Requirement(remainder, "zero", reason),
        ]
        form = step * assuming(steps, least) + first + assuming(remainder, 0, spread)
        return form, [*self.requirements, *(each for each in own if not is_certain(each))]

    def _pattern(self) -> tuple[int, int, int]:
        """Each value is `first` and some steps, and then at most `spread` more."""
        valid = np.zeros(self.tried + 1, bool)
        valid[self.values] = True
        tail = valid[self.tried // 2 :]
        later = np.flatnonzero(tail)
        for step in map(int, later[1:] - later[:1]):
            if step > len(tail) // 2:
                break
            if np.array_equal(tail[step:], tail[:-step]):
                residues = np.unique(self.values % step)
                gaps = np.diff(residues, prepend=residues[-1] - step)
                if gaps.max() > 1:
                    return step, int(residues[gaps.argmax()]), step - int(gaps.max())
                break
        return 1, 0, 0


def nearest_valid(
    sizes: Mapping[str, int], free: Sequence[str], requirements: Sequence[Requirement]
) -> dict[str, int] | None:
    """Values near `sizes` that satisfy all the requirements, in which only the names in `free` differ."""
    if all(each.holds(sizes) for each in requirements):
        return dict(sizes)
    choices = [Choices.of(name, requirements, sizes[name]) for name in free]
    if not choices or not all(len(each.values) for each in choices):
        return None
    count = int(_MOST_COMBINATIONS ** (1 / len(choices)))
    nearest = {each.name: each.nearest(sizes[each.name], 1) for each in choices}
    # A linear layer after a flatten ties several axes, which are then most often equal.
    cubes = nearest | {name: np.arange(1, _LONGEST) for name in free if sizes[name] > 1}
    grids = [
        dict(zip(free, np.ix_(*(each.nearest(near or sizes[each.name], count) for each in choices))))
        for near in (0, 1)
        if len(free) <= 32  # NumPy's most axes
    ]
    for values in (nearest, cubes, *grids):
        valid = Trial({**sizes, **values}).all_hold(requirements)
        distance = sum(np.log(own / sizes[name]) ** 2 for name, own in values.items())
        best = np.where(valid, distance, np.inf).argmin()
        found = {**sizes, **{name: int(np.broadcast_to(own, valid.shape).flat[best]) for name, own in values.items()}}
        if all(each.holds(found) for each in requirements):
            return found
    return None


def solved(names: Mapping[str, int], requirements: Sequence[Requirement]) -> tuple[dict[str, int], list[Requirement]]:
    """The form of each name, and what makes it true."""
    forms, kept = {}, []
    for name, size in names.items():
        forms[name], own = Choices.of(name, requirements, typical(size)).form(size)
        kept += own
    return forms, kept
