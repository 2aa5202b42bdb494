"""What is known of a model's open sizes, and what follows from it: which stay open, their forms and typical values."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from voxc_runtime import ArgumentError

from ...ir.limits import MAX_ELEMENTS
from ...ir.operators import Shape
from ...ir.sizes import OpenSizes, Requirement, evaluate, named
from .forms import Choices, names_in, nearest_valid, solved, substituted
from .shapes import NamedShape, text, with_sizes

Settled = dict[str, int | str]  # the number, or the other name, that takes a name's place


@dataclass(frozen=True)
class Plan:
    named_shapes: Mapping[str, NamedShape]  # of the inputs
    typical: Mapping[str, int]  # of each name that is open
    given: frozenset[str]  # the names whose typical value the user chose
    chosen: frozenset[str]  # the names that the user gave to axes, which are never joined with another
    outside: Sequence[Requirement] = ()  # those that the nodes do not show
    known: Sequence[Requirement] = ()

    def requiring(self, outside: Sequence[Requirement]) -> "Plan":
        return replace(self, outside=outside, known=outside)._with(self.typical, {})

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The inputs' shapes, with each name in the form that shows which values it takes."""
        return {name: with_sizes(shape, self._forms[0]) for name, shape in self.named_shapes.items()}

    def sizes(self, found: Sequence[Requirement]) -> OpenSizes:
        """The open sizes of a graph that has these `shapes`, and whose nodes need what is `found`."""
        forms, of_forms = self._forms
        return OpenSizes(forms, tuple(dict.fromkeys([*of_forms, *self.outside, *found])))

    def learnt(self, found: Sequence[Requirement], element_counts: Sequence[int]) -> "Plan":
        """The plan that follows from an import with these `shapes`, which made tensors of so many elements."""
        plan = replace(self, known=self.sizes(found).requirements)._with(self._within_limit(element_counts), {})
        while settled := plan._settled():
            plan = plan._with({name: size for name, size in plan.typical.items() if name not in settled}, settled)
        return plan._with(plan._workable(), {})

    @cached_property
    def _names(self) -> dict[str, int]:
        return {name: named(name, size) for name, size in self.typical.items()}

    @cached_property
    def _forms(self) -> tuple[dict[str, int], list[Requirement]]:
        return solved(self._names, self.known)

    def _with(self, typical: Mapping[str, int], settled: Settled) -> "Plan":
        names = {name: named(name, size) for name, size in typical.items()}
        names |= {name: names[other] if isinstance(other, str) else other for name, other in settled.items()}
        shapes = {
            name: tuple(settled.get(size, size) if isinstance(size, str) else size for size in shape)
            for name, shape in self.named_shapes.items()
        }
        outside, known = (substituted(each, names) for each in (self.outside, self.known))
        return replace(self, named_shapes=shapes, typical=typical, outside=outside, known=known)

    def _within_limit(self, element_counts: Sequence[int]) -> Mapping[str, int]:
        """The typical sizes, with the guessed ones halved until each tensor fits, as attention's scores may not."""
        sizes = self.typical
        while any(evaluate(count, sizes) > MAX_ELEMENTS for count in element_counts):
            halved = {name: size if name in self.given else max(size // 2, 1) for name, size in sizes.items()}
            if halved == sizes:
                return self.typical
            sizes = halved
        return sizes

    def _settled(self) -> Settled:
        """Each of the file's names that must equal another name, or else each name that can have only one value."""
        settled: Settled = {}
        if not all(each.holds(self.typical) for each in self.known if names_in(each.size) <= self.given):
            return settled
        names = self._names
        order = sorted(names, key=lambda name: (name not in self.chosen, name not in self.given))
        for each in self.known:
            if each.kind == "zero" and len(pair := sorted(names_in(each.size), key=order.index)) == 2:
                first, second = pair
                is_equality = each.size in (names[first] - names[second], names[second] - names[first])
                if is_equality and second not in self.chosen and second not in settled.values():
                    settled.setdefault(second, settled.get(first, first))
        for name in () if settled else names:
            if len((choices := Choices.of(name, self.known, self.typical[name])).values) == 1:
                settled[name] = int(choices.values[0])
                reason = choices.requirements[-1].reason
                warnings.warn(f"'{name}' is fixed at {settled[name]}, since at any other size {reason}", stacklevel=2)
        return settled

    def _workable(self) -> dict[str, int]:
        """The typical sizes, with those that were guessed moved to the nearest that the model takes."""
        guessed = [name for name in self.typical if name not in self.given]
        if (found := nearest_valid(self.typical, guessed, self.known)) is not None:
            return found
        broken = [each for each in self.known if not each.holds(self.typical)]
        reason = min(broken, key=lambda each: not names_in(each.size) <= self.given).reason
        found = nearest_valid(self.typical, list(self.typical), self.known)
        remedy = f"the nearest that works is the {self._text(found)}" if found else "give one that it takes"
        raise ArgumentError(f"the model cannot take the typical {self._text(self.typical)}, since {reason}; {remedy}")

    def _text(self, sizes: Mapping[str, int]) -> str:
        shapes = {name: shape for name, shape in self.named_shapes.items() if any(isinstance(n, str) for n in shape)}
        return "shape " + " and ".join(f"{name}={text(with_sizes(shape, sizes))}" for name, shape in shapes.items())
