"""Gives every buffer of a program its place."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..ir.program import Buffer, Pointer, Program, Stage, Step
from ..ir.sizes import is_open, typical
from .size_table import SizeTable, reasons_of

ALIGNMENT = 64  # a cache line, and the widest vector


@dataclass(frozen=True)
class Address:
    area: str  # "weights", "packed", "checks", "arena", or "ports", where `port` counts the inputs, then the outputs
    offset: int
    port: int = 0

    def __str__(self) -> str:
        return f"{f'port {self.port}' if self.area == 'ports' else self.area} + {self.offset}"


@dataclass(frozen=True)
class OpenPlan:
    """The run steps at any size. Offsets, tasks and the arena's bytes are rows of the table."""

    table: SizeTable
    run: tuple[tuple[Address, ...], ...]  # for each step: reads, writes, workspaces, and sizes in the area "size"
    tasks: Mapping[int, int]  # by each stage's own count
    arena: int
    description_bytes: int  # they lead the arena, before every offset
    head: tuple[Address, ...]


@dataclass(frozen=True)
class MemoryPlan:
    """The packed area holds copied constants, then prepare's results, then what only prepare itself needs.

    Open sizes have their typical values here.
    """

    prepare: tuple[tuple[Address, ...], ...]  # for each step: reads, writes, workspaces
    run: tuple[tuple[Address, ...], ...]
    constants: dict[Buffer, int]  # offsets in the weights, ascending
    weights_bytes: int
    copied_bytes: int  # the first constants, which run steps read at the same offsets in the packed area
    packed_bytes: int
    prepare_bytes: int
    arena_bytes: int
    scratch_bytes: int
    open: OpenPlan | None = None
    head: tuple[Address, ...] = ()  # what the job's kernels read in its place


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def scratch_offsets(stage: Stage) -> list[int]:
    """Where each of the stage's buffers starts in a thread's scratch, and last, where they end."""
    offsets = [0]
    for size in stage.scratch:
        offsets.append(offsets[-1] + aligned(size))
    return offsets


def plan_variants(programs: Sequence[Program]) -> list[MemoryPlan]:
    """Plans that share one file of weights, in which a constant that several of the programs have is stored once."""
    stored = _stored_constants(programs)
    in_run = (stored[buffer] for program in programs for buffer in _constants(program.run, program.head_reads))
    copied, copied_bytes = _end_to_end(dict.fromkeys(in_run), 0)
    others, weights_bytes = _end_to_end(
        (each for each in dict.fromkeys(stored.values()) if each not in copied), copied_bytes
    )
    offsets = copied | others
    places = {
        buffer: Address("packed" if each in copied else "weights", offsets[each]) for buffer, each in stored.items()
    }
    reasons = reasons_of(programs)
    return [_plan(program, places, offsets, copied_bytes, weights_bytes, reasons) for program in programs]


def _constants(steps: Sequence[Step], further: Sequence[Pointer]) -> list[Buffer]:
    buffers = (pointer.buffer for pointer in itertools.chain(*(step.reads for step in steps), further))
    return list(dict.fromkeys(buffer for buffer in buffers if buffer.data is not None))


def _stored_constants(programs: Sequence[Program]) -> dict[Buffer, Buffer]:
    """For each constant, the first with the same bytes."""
    firsts: dict[object, Buffer] = {}
    stored = {}
    for program in programs:
        for buffer in _constants(program.prepare + program.run, program.head_reads):
            assert buffer.data is not None
            # One program is not worth the time of hashing.
            key = (buffer.size, hashlib.sha256(buffer.data.tobytes()).digest()) if len(programs) > 1 else buffer
            stored[buffer] = firsts.setdefault(key, buffer)
    return stored


def _plan(
    program: Program,
    places: dict[Buffer, Address],
    constants: dict[Buffer, int],
    copied_bytes: int,
    weights_bytes: int,
    reasons: Sequence[str],
) -> MemoryPlan:
    _check_data_flow(program)
    prepare, run = [_arguments(step) for step in program.prepare], [_arguments(step) for step in program.run]
    in_prepare, in_run = _lifetimes(prepare), _lifetimes(run)

    results = (buffer for buffer in in_prepare if buffer.data is None and buffer in in_run)
    kept, packed_bytes = _end_to_end(results, copied_bytes)

    ports = enumerate(program.inputs + program.outputs)
    places = places | {port.buffer: Address("ports", 0, index) for index, port in ports}
    places |= {check.buffer: Address("checks", check.buffer.size * at) for at, check in enumerate(program.checks)}
    places |= {buffer: Address("packed", offset) for buffer, offset in kept.items()}
    temporaries, temporary_bytes = _overlay({key: life for key, life in in_prepare.items() if key not in places})
    places |= {buffer: Address("packed", packed_bytes + offset) for buffer, offset in temporaries.items()}
    intermediates, arena_bytes = _overlay({key: life for key, life in in_run.items() if key not in places})
    places |= {buffer: Address("arena", offset) for buffer, offset in intermediates.items()}

    def address(pointer: Pointer) -> Address:
        place = places[pointer.buffer]
        return Address(place.area, place.offset + typical(pointer.offset), place.port)

    open_plan = _open_plan(program, run, places, SizeTable(program, reasons)) if program.sizes else None
    stages = [stage for step in program.prepare + program.run for stage in step.code.stages]
    return MemoryPlan(
        prepare=tuple(tuple(map(address, pointers)) for pointers in prepare),
        run=tuple(tuple(map(address, pointers)) for pointers in run),
        constants=constants,
        weights_bytes=weights_bytes,
        copied_bytes=copied_bytes,
        packed_bytes=packed_bytes,
        prepare_bytes=packed_bytes + temporary_bytes,
        arena_bytes=arena_bytes + _check_bytes(program) + (open_plan.description_bytes if open_plan else 0),
        # Processors fetch lines in pairs, and two threads must not share a pair.
        scratch_bytes=aligned(max((scratch_offsets(stage)[-1] for stage in stages), default=0), 2 * ALIGNMENT),
        open=open_plan,
        head=tuple(map(address, program.head_reads)),
    )


def _check_bytes(program: Program) -> int:
    """The answers of the checks lie side by side in the arena, before its other buffers."""
    return aligned(sum(check.buffer.size for check in program.checks))


def _open_plan(
    program: Program, run: Sequence[Sequence[Pointer]], places: Mapping[Buffer, Address], table: SizeTable
) -> OpenPlan:
    """At every step the live buffers keep their typical order, and each starts where those below it have ended."""
    lifetimes = {buffer: life for buffer, life in _lifetimes(run).items() if places[buffer].area == "arena"}
    upwards = sorted(lifetimes, key=lambda buffer: (places[buffer].offset, typical(buffer.size)))
    tops: dict[int, int] = {}  # at each step, the end of the highest buffer so far
    starts: dict[Buffer, int] = {}
    for buffer in upwards:
        starts[buffer] = table.largest(tops[step] for step in lifetimes[buffer] if step in tops)
        tops.update(zip(lifetimes[buffer], itertools.repeat(table.after(starts[buffer], aligned(buffer.size)))))

    def address(pointer: Pointer) -> Address:
        place = places[pointer.buffer]
        if pointer.buffer in starts:
            return Address(place.area, table.after(starts[pointer.buffer], pointer.offset))
        return Address(place.area, table.of(place.offset + pointer.offset), place.port)

    addresses = tuple(
        (*map(address, pointers), *(Address("size", table.of(size)) for size in step.code.sizes))
        for step, pointers in zip(program.run, run, strict=True)
    )
    tasks = {stage.tasks: table.of(stage.tasks) for step in program.run for stage in step.code.stages}
    arena = table.after(table.largest(tops.values()), _check_bytes(program))
    head = tuple(map(address, program.head_reads))
    return OpenPlan(table, addresses, tasks, arena, aligned(table.bytes), head)


def describe_plan(program: Program, plan: MemoryPlan) -> str:
    lines = [f"{name:<14}{size:>15,}" for name, size in vars(plan).items() if name.endswith("_bytes")]
    for phase, steps, addresses in (("prepare", program.prepare, plan.prepare), ("run", program.run, plan.run)):
        for index, (step, places) in enumerate(zip(steps, addresses, strict=True)):
            lines.append(f"\n{phase} {index}: {step.summary.name!r}, {step.summary.operator}")
            roles = ["reads"] * len(step.reads) + ["writes"] * len(step.writes) + ["works in"] * len(places)
            for role, pointer, place in zip(roles, _arguments(step), places, strict=False):
                lines.append(f"    {role:<9}{place!s:<24}of a buffer of {typical(pointer.buffer.size):,} bytes")
    return "\n".join(lines) + "\n"


def _arguments(step: Step) -> tuple[Pointer, ...]:
    return step.reads + step.writes + tuple(Pointer(Buffer(size)) for size in step.code.workspaces)


def _lifetimes(steps: Sequence[Sequence[Pointer]]) -> dict[Buffer, range]:
    lifetimes: dict[Buffer, range] = {}
    for index, pointers in enumerate(steps):
        for pointer in pointers:
            first = lifetimes[pointer.buffer].start if pointer.buffer in lifetimes else index
            lifetimes[pointer.buffer] = range(first, index + 1)
    return lifetimes


def _end_to_end(buffers: Iterable[Buffer], end: int) -> tuple[dict[Buffer, int], int]:
    offsets = {}
    for buffer in buffers:
        offsets[buffer] = end
        end += aligned(buffer.size)
    return offsets, end


def _overlay(lifetimes: dict[Buffer, range]) -> tuple[dict[Buffer, int], int]:
    """Offsets at which buffers that are live together do not overlap, and the bytes that this takes.

    Largest first is usually the tightest, but no order always is.
    """
    sizes = {buffer: typical(buffer.size) for buffer in lifetimes}
    orders = (
        sorted(lifetimes, key=lambda buffer: -sizes[buffer]),
        sorted(lifetimes, key=lambda buffer: -sizes[buffer] * len(lifetimes[buffer])),
        sorted(lifetimes, key=lambda buffer: (-sizes[buffer], -lifetimes[buffer].stop)),
        list(lifetimes),
    )
    return min((_first_fit(order, lifetimes, sizes) for order in orders), key=lambda result: result[1])


def _first_fit(
    order: Sequence[Buffer], lifetimes: dict[Buffer, range], sizes: Mapping[Buffer, int]
) -> tuple[dict[Buffer, int], int]:
    offsets: dict[Buffer, int] = {}
    taken: dict[int, list[tuple[int, int]]] = {}  # at each step
    total = 0
    for buffer in order:
        offset, size = 0, aligned(sizes[buffer])
        for start, end in sorted({span for step in lifetimes[buffer] for span in taken.get(step, ())}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        for step in lifetimes[buffer]:
            taken.setdefault(step, []).append((offset, offset + size))
        total = max(total, offset + size)
    return offsets, total


def _check_data_flow(program: Program) -> None:
    """These would be faults of the compiler, and would otherwise show only as wrong numbers."""
    ports = [port.buffer for port in program.inputs + program.outputs]
    if len(set(ports)) < len(ports) or any(buffer.data is not None for buffer in ports):
        raise AssertionError("a port's buffer is another port's, or a constant")
    for step in program.prepare + (() if program.sizes else program.run):
        sizes = (size for pointer in _arguments(step) for size in (pointer.offset, pointer.buffer.size))
        if step.code.sizes or is_open((*sizes, *(stage.tasks for stage in step.code.stages))):
            raise AssertionError(f"step {step.summary.name!r} has an open size that nothing gives it")
    prepared = _written(program.prepare, given=set(), read_only=set(ports))
    given = prepared | {port.buffer for port in program.inputs}
    written = _written(program.run, given=given, read_only=given)
    for port in program.outputs:
        if port.view.span and port.buffer not in written:
            raise AssertionError(f"no step writes the output {port.name!r}")


def _written(steps: Sequence[Step], given: set[Buffer], read_only: set[Buffer]) -> set[Buffer]:
    written: set[Buffer] = set()
    for step in steps:
        for buffer in (pointer.buffer for pointer in step.reads):
            if buffer.size and buffer.data is None and buffer not in written and buffer not in given:
                raise AssertionError(f"step {step.summary.name!r} reads a buffer that nothing has written")
        for buffer in (pointer.buffer for pointer in step.writes):
            if buffer.data is not None or buffer in read_only:
                raise AssertionError(f"step {step.summary.name!r} writes a buffer that is read-only")
            written.add(buffer)
    return written
