"""What a product on tensor cores costs, from counts of its instructions and the target's facts."""

import math
from dataclasses import replace

from ....ir.kernel import Applied, Kernel, item_bytes
from ....ir.precision import Precision
from ....ir.view import View
from ....target import CudaTarget
from ...template import ceil_div
from ..cost import WARP, Cost, view_bytes
from .atom import MMA
from .filling import is_copied
from .product import Product
from .slab import UNIT_BYTES, UNIT_CHANNELS, UNIT_WORDS, Slab
from .splits import adding_tiling, share_view
from .statistics import statistics_words
from .tensors import WORD_BYTES, run_length
from .tiling import Tiling

SCHEDULERS = 4  # of a multiprocessor; each has a tensor core, and issues an instruction a cycle
WIDE_ACCESS_CYCLES = 4  # a warp's 512 bytes, from shared memory or the first cache
L2_BYTES_PER_CYCLE = 32  # for one multiprocessor, when all are reading
MEMORY_LATENCY, L2_LATENCY = 800, 250  # cycles
_LATENCY_WARPS = 1  # a warp's MMAs are independent, so one for each scheduler nearly fills it
_SPARE_REGISTERS = 40  # addresses, and rows in flight
_FILLING_REGISTERS = 64  # a prologue's terms, and a few units
_SPLITTING_REGISTERS = 48  # more, where a prologue's results are split into parts
_UNIT_INSTRUCTIONS = 6  # to copy 16 bytes
_LINE_INSTRUCTIONS = 24  # to find a slot's place


def shared_words(product: Product) -> int:
    slabs = product.slabs * product.slab.units * UNIT_WORDS
    return max(slabs, statistics_words(product.kernel, product.tiling) if product.splits == 1 else 0)


def product_costs(product: Product, gpu: CudaTarget) -> list[Cost]:
    kernel, tiling, terms, parts = product.kernel, product.tiling, product.terms, product.precision.parts
    source, warps, sums = kernel.views["source"], tiling.threads // WARP, tiling.lane_rows * tiling.lane_columns
    weights = terms.steps * terms.step_taps * parts * product.tiles // 2  # a warp's loads in a round
    loads = weights + terms.steps * len(product.loads) * parts
    fetched = math.prod(product.slab.shape) * terms.chunk * item_bytes(source.dtype)
    fetched += weights * WARP * UNIT_BYTES * tiling.column_warps
    a_round = warp_cycles(gpu, product.round_mmas, loads, sums * product.flushes, fetched / warps)

    working = SCHEDULERS * a_round
    overlaps = product.slabs == 2 and is_copied(source, terms.channels, product.precision)
    waits = max(terms.steps * L2_LATENCY - working, 0) + max(MEMORY_LATENCY - working * overlaps, 0)
    filling = filling_instructions(
        product.slab, source, terms.channels, product.precision, kernel.prologue, tiling.threads
    )
    ending = sums * 2 if product.splits > 1 else ending_instructions(kernel, tiling)
    held = 2 * terms.step_taps * parts * product.tiles
    while_filling = _FILLING_REGISTERS + _SPLITTING_REGISTERS * (parts > 1 and bool(kernel.prologue))
    registers = sums + held + max(sums * product.flushes + held + _SPARE_REGISTERS, while_filling)
    shares = view_bytes(share_view(tiling, product.splits)) if product.splits > 1 else 0
    packed = terms.rounds * weights * WARP * UNIT_BYTES * tiling.groups * tiling.column_blocks * tiling.column_warps
    moved = view_bytes(source) + packed + (shares or view_bytes(kernel.result))
    launch = Cost(
        product.splits * tiling.blocks, tiling.threads, registers, 0, moved, shared_words(product) * WORD_BYTES
    )
    main = with_phases(launch, gpu, product.rounds * a_round, product.rounds * filling + ending, product.rounds * waits)
    if not shares:
        return [main]
    tiling = adding_tiling(tiling)
    adding = ending_instructions(kernel, tiling) + 3 * product.splits * tiling.lane_columns
    return [main, Cost(tiling.blocks, tiling.threads, 96, adding, shares + view_bytes(kernel.result))]


def warp_cycles(gpu: CudaTarget, mmas: int, loads: int, others: int, fetched_bytes: float) -> float:
    """A warp's share of its multiprocessor while it multiplies. The units work at once, though never perfectly."""
    multiplying = mmas and mmas * MMA.multiply_adds / gpu.tensor_multiply_adds_per_cycle
    units = (
        multiplying,
        (mmas + loads + others) / SCHEDULERS,
        loads * WIDE_ACCESS_CYCLES,
        fetched_bytes / L2_BYTES_PER_CYCLE,
    )
    return math.cbrt(sum(each**3 for each in units))


def with_phases(launch: Cost, gpu: CudaTarget, cycles: float, instructions: float, waits: float) -> Cost:
    """For warps that multiply for `cycles`, and between barriers issue other `instructions` and wait for memory."""
    launch = replace(launch, is_dynamic=True, latency_warps=_LATENCY_WARPS)
    resident = launch.warps(gpu)
    cycles = math.hypot(cycles, instructions / SCHEDULERS) * SCHEDULERS * math.ceil(resident / SCHEDULERS) / resident
    between = instructions * ceil_div(launch.threads, WARP * SCHEDULERS)
    return replace(
        launch, instructions=cycles * gpu.multiply_adds_per_cycle / WARP, waits=MEMORY_LATENCY + waits + between
    )


def ending_instructions(kernel: Kernel, tiling: Tiling) -> float:
    """Of `Results.write`."""
    assert kernel.result
    length = run_length(kernel.result, math.gcd(tiling.run, tiling.columns // kernel.phase_count))
    each = 0.5 + len(kernel.epilogue) + 3 * bool(kernel.norm) + 4 / length
    return tiling.lane_rows * tiling.lane_columns * each + (100 + 12 * tiling.lane_columns) * bool(kernel.norm) + 60


def filling_instructions(
    slab: Slab, source: View, channels: int, precision: Precision, prologue: Applied, threads: int
) -> float:
    """Of a thread, for one `Filling`."""
    parts, (deep, high, wide) = precision.parts, slab.shape
    turns = ceil_div(high * wide * slab.groups, threads)
    converting = 4 * (2 + 1.5 * len(prologue)) * bool(prologue) + 24 * (parts - 1)
    if not is_copied(source, channels, precision):
        reads = UNIT_CHANNELS // run_length(source, channels)
        return turns * (_LINE_INSTRUCTIONS + deep * (converting + 4 + 3 * reads))
    passes = 1 + bool(converting)
    return turns * (passes * _LINE_INSTRUCTIONS + deep * (converting + parts * (_UNIT_INSTRUCTIONS + 2 * (passes - 1))))
