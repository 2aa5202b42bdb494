"""All that depends on a call's sizes, as the rows of arithmetic that `targets/sizes.h` goes through once for each call.

A row is named by its number. The checks come first, so that the rest is computed only for sizes that the network takes.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

from ..ir.limits import MAX_ELEMENTS
from ..ir.program import Program
from ..ir.sizes import Atom, Named, OpenSizes, Requirement, Size, atoms, of_atom

_OPERATIONS = {"//": "DIVIDE", "min": "SMALLER", "max": "LARGER"}
# As voxc.h lays them out. The generated source asserts it.
DESCRIPTION_BYTES, TENSOR_BYTES = 88, 48


def name_of(size: int, sizes: OpenSizes) -> str | None:
    """Where the network ties several names to one size, the name in whose terms it is."""
    own = {atom.name for atom in atoms(size) if isinstance(atom, Named)}
    names = [name for name, form in sizes.names.items() if isinstance(size, Size) and form == size]
    return max(names, key=own.__contains__, default=None)


def open_shape(shape: Sequence[int], sizes: OpenSizes) -> list[int | str]:
    return [name_of(size, sizes) or str(size) if isinstance(size, Size) else size for size in shape]


def reasons_of(programs: Sequence[Program]) -> list[str]:
    """Why a call may be refused. A library gives the number of one."""
    return list(dict.fromkeys(each.reason for program in programs for each in _requirements(program.sizes)))


def _requirements(sizes: OpenSizes) -> Iterator[Requirement]:
    known = {atom.name: atom for form in sizes.names.values() for atom in atoms(form) if isinstance(atom, Named)}
    for name, atom in known.items():
        least = int(max(atom.least, 1))
        yield Requirement(of_atom(atom) - least + 1, "positive", f"{name} must be at least {least}")
        if atom.most < math.inf:
            yield Requirement(int(atom.most) + 1 - of_atom(atom), "positive", f"{name} must be at most {atom.most:.0f}")
    yield from sizes.requirements
    for name, atom in known.items():
        if (form := sizes.names[name]) != of_atom(atom):
            yield Requirement(form - of_atom(atom), "zero", f"{name} must equal {form}")


class SizeTable:
    def __init__(self, program: Program, reasons: Sequence[str]) -> None:
        self.rows: list[tuple[str, int, int]] = []
        self._numbers: dict[tuple[str, int, int], int] = {}
        self._of_size: dict[int, int] = {}
        self._of_name: dict[str, int] = {}
        self._read_inputs(program)
        numbers = {reason: number for number, reason in enumerate(reasons)}
        for each in _requirements(program.sizes):
            self._row(each.kind.upper(), self.of(each.size), self.of(numbers[each.reason]))
        views = [port.view for port in program.inputs + program.outputs]
        for shape in (*(view.shape for view in views), *(step.summary.shape for step in program.run)):
            self._row("AT_MOST", self._all("MULTIPLY", map(self.of, shape), 1), self.of(MAX_ELEMENTS))
        self.ports = [self._side_by_side((*view.shape, *view.strides)) for view in views]
        self.values_offset = DESCRIPTION_BYTES + TENSOR_BYTES * len(views)
        # For a profile: which 64-bit words of a description hold each kernel's flops, bytes and shape.
        self.kernel_words = [
            [
                self.values_offset // 8 + self.of(size)
                for size in (own.flops, own.read_bytes, own.written_bytes, *own.shape)
            ]
            for own in (step.summary for step in program.run)
        ]

    @property
    def bytes(self) -> int:
        """Of a description, with its tensors and these values."""
        return self.values_offset + 8 * len(self.rows)

    def of(self, size: int) -> int:
        if not isinstance(size, Size):
            return self._row("CONSTANT", int(size), 0)
        if size not in self._of_size:
            terms = [
                self._all("MULTIPLY", [*map(self._atom, monomial), *([self.of(factor)] if factor != 1 else [])], 1)
                for monomial, factor in size.terms.items()
            ]
            self._of_size[size] = self._all("ADD", terms, 0)
        return self._of_size[size]

    def after(self, row: int, size: int) -> int:
        return row if size == 0 else self._row("ADD", row, self.of(size))

    def largest(self, rows: Iterable[int]) -> int:
        return self._all("LARGER", sorted(set(rows)), 0)

    def _read_inputs(self, program: Program) -> None:
        for number, port in enumerate(program.inputs):
            for axis, size in enumerate(port.view.shape):
                given, name = self._row("AXIS", number, axis), name_of(size, program.sizes)
                if isinstance(size, Size) and name is None:
                    raise AssertionError(f"axis {axis} of the input {port.name!r} is {size}, which no name stands for")
                self._row("SAME", given, self.of(size) if name is None else self._of_name.setdefault(name, given))

    def _atom(self, atom: Atom) -> int:
        if not isinstance(atom, Named):
            is_itself = (atom.function, atom.b) == ("//", 1)
            return (
                self.of(atom.a) if is_itself else self._row(_OPERATIONS[atom.function], *map(self.of, (atom.a, atom.b)))
            )
        if atom.name not in self._of_name:
            raise AssertionError(f"no input has the size {atom.name}")
        return self._of_name[atom.name]

    def _side_by_side(self, sizes: Sequence[int]) -> int:
        rows, zero = list(map(self.of, sizes)), self.of(0)
        self.rows += [("ADD", row, zero) for row in rows]
        return len(self.rows) - len(rows)

    def _all(self, operation: str, rows: Iterable[int], of_none: int) -> int:
        return functools.reduce(functools.partial(self._row, operation), list(rows) or [self.of(of_none)])

    def _row(self, operation: str, a: int, b: int) -> int:
        if (row := (operation, a, b)) not in self._numbers:
            self._numbers[row] = len(self.rows)
            self.rows.append(row)
        return self._numbers[row]
