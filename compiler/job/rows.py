"""The job's kernels for a processor: a task takes a row of voxels, and the lanes run along a voxel's channels.

Each takes the arguments of its namesake in `voxels.py`, and then the thread's scratch.
"""

import functools
from collections.abc import Callable, Sequence

from tvm import tirx

from ..ir.program import Features
from ..schedules.loops import Statement, lanes, loop, when
from ..te_ops.stages import Expr, index
from . import voxels
from .statements import Arguments, Memory, Work, either, local, named, pieces, real, steps, whole
from .voxels import Finishing, Judging, Resampling, Restoring, Score, Source, Tap, Weighing, magnitude_bits, mixed

MOST_CLASSES, MOST_FEATURES = 1000, 256
ROW_FLOATS = 1 << 15  # of a piece's row, which the second-level cache then holds beside its four neighbours

_BLOCK = 64  # voxels, whose 32 features and as many scores stay in the first cache
_TILE = 8  # voxels of the head's product: two multiply-adds start in a cycle, and each takes four
_SUMS = 4  # vectors of the resampling, likewise
_SCORES_START = _BLOCK * MOST_FEATURES  # in the scratch, after a block's features
SCRATCH_BYTES = 4 * (_SCORES_START + _BLOCK * 1024)


def _spread(value: Expr, width: int) -> Expr:
    return tirx.Broadcast(value, width)


def _in_blocks(length: Expr, body: Callable[[Expr, Expr], Statement]) -> Statement:
    """`body` gets the first voxel, and their count."""
    return loop(pieces(length, _BLOCK), lambda n: named([n * _BLOCK, tirx.min(length - n * _BLOCK, _BLOCK)], body))


def _over_channels(channels: int, width: int, body: Callable[[Expr], Statement]) -> Statement:
    """The last vector steps back over the one before."""
    width = min(width, channels)
    starts = sorted({min(start, channels - width) for start in range(0, channels, width)})
    return steps(*(lanes(width, lambda lane, start=start: body(lane + start)) for start in starts))  # type: ignore[misc]


def _folded(values: Memory, width: int, function: Callable[[Expr, Expr], Expr]) -> Statement:
    """Leaves the result for the whole vector in each of its lanes."""

    def exchange(distance: int) -> Statement:
        other = tirx.Shuffle([values.vector(0, width)], [lane ^ distance for lane in range(width)])
        return values.put(0, function(values.vector(0, width), other))

    return steps(*(exchange(1 << bit) for bit in range(width.bit_length() - 1)))


def resample(arguments: Arguments, width: int) -> Work:
    job, width = Resampling(arguments), width // 2  # of float64
    arguments.memory("scratch")
    stretch, length = _SUMS * width, job.extents[2]

    def vectors(z: Expr, y: Expr, x: Expr, totals: Memory) -> Statement:
        def each(value: Callable[[int], Expr]) -> Statement:
            return steps(*(totals.put(at, value(at)) for at in range(0, stretch, width)))

        def add(first: Expr, weight: Expr) -> Statement:
            wide = f"float64x{width}"
            return each(
                lambda at: totals.vector(at, width) + job.source.vector(first + at, width).astype(wide) * weight
            )

        cleared = each(lambda _: _spread(tirx.const(0, "float64"), width))
        return steps(cleared, job.taps([z, y, x], add), loop(stretch, lambda n: job.write([z, y, x + n], totals[n])))

    def row(z: Expr, y: Expr) -> Statement:
        def stretched(n: Expr) -> Statement:
            x = tirx.min(n * stretch, length - stretch)
            return local(stretch, "float64", lambda totals: vectors(z, y, x, totals))

        has_vectors = tirx.all(tirx.EQ(job.source.strides[2], index(1)), length >= stretch)
        return either(has_vectors, loop(pieces(length, stretch), stretched), loop(length, lambda x: job.voxel(z, y, x)))

    return Work(job.extents[:2], row)


def _head(
    matrix: Memory,
    channels: int,
    scratch: Memory,
    count: Expr,
    vectors: Expr,
    width: int,
    write: Callable[[Expr, Expr, Expr], Statement],
) -> Statement:
    """Multiplies a block's features. `write` gets a voxel, a first class and a vector, the last classes first."""

    def tile(first: Expr, column: Expr, sums: Memory) -> Statement:
        def add(channel: Expr, row: Expr) -> Statement:
            def product(n: int) -> Expr:
                return sums.vector(n * width, width) + row * scratch[first * channels + channel + n * channels]

            return steps(*(sums.put(n * width, product(n)) for n in range(_TILE)))

        bias = matrix.vector(matrix.at(index(channels)) + column, width)
        return steps(
            *(sums.put(n * width, bias) for n in range(_TILE)),
            loop(channels, lambda k: named([matrix.vector(matrix.at(k) + column, width)], functools.partial(add, k))),
            *(when(first + n < count, write(first + n, column, sums.vector(n * width, width))) for n in range(_TILE)),
        )

    def tiles(number: Expr, vector: Expr) -> Statement:
        return local(_TILE * width, "float32", lambda sums: tile(number * _TILE, (vectors - 1 - vector) * width, sums))

    return loop(pieces(count, _TILE), lambda number: loop(vectors, lambda vector: tiles(number, vector)))


def _gathered(
    source: Source,
    scratch: Memory,
    start: Sequence[Expr],
    count: Expr,
    channels: Expr,
    width: int,
    weight: Callable[[Expr], Expr],
) -> Statement:
    """Puts the weighted values of a block into the scratch, as totals lie: each voxel's, and then a gap.

    A vector that overhangs a voxel is overwritten by what follows it.
    """

    def voxel(n: Expr) -> Expr:
        return source.values.at(*start) + n * source.values.strides[2]

    def place(n: Expr) -> Expr:
        return n * (channels + 1) + _SCORES_START

    if not source.features:  # planar scores are read along their rows
        return loop(
            channels, lambda c: loop(count, lambda n: scratch.put(place(n) + c, source.value(voxel(n), c) * weight(n)))
        )
    features = source.features.channels

    def activated(to: Callable[[Expr], Expr], factor: Callable[[Expr], Expr]) -> Statement:
        def one(at: Expr, first: Expr, scale: Expr) -> Statement:
            return _over_channels(features, width, lambda c: scratch.put(first + c, source.value(at, c) * scale))

        return loop(count, lambda n: named([voxel(n), to(n), factor(n)], one))

    if source.matrix is None:
        return activated(place, weight)
    return steps(
        activated(lambda n: n * features, lambda _: real(1)),
        _head(
            source.matrix,
            features,
            scratch,
            count,
            pieces(channels, width),
            width,
            lambda n, column, scores: scratch.put(place(n) + column, scores * weight(n)),
        ),
    )


def weigh(arguments: Arguments, features: Features | None, has_head: bool, width: int) -> Work:
    source, job, scratch = Source(arguments, features, has_head), Weighing(arguments), arguments.memory("scratch")

    def block(z: Expr, y: Expr, x: Expr, count: Expr) -> Statement:
        def weight(n: Expr) -> Expr:
            return job.weight(z, y, x + n)

        def added(first: Expr, length: Expr, vectors: Expr) -> Statement:
            def vector(at: Expr) -> Statement:
                total = job.totals.vector(first + at, width) + scratch.vector(at + _SCORES_START, width)
                return job.totals.put(first + at, total)

            def scalar(at: Expr) -> Statement:
                return job.totals.put(first + at, job.totals[first + at] + scratch[at + _SCORES_START])

            rest = loop(length - vectors * width, lambda n: scalar(vectors * width + n))
            return steps(loop(vectors, lambda n: vector(n * width)), rest)

        length = count * (job.channels + 1)
        return steps(
            _gathered(source, scratch, [z, y, x], count, job.channels, width, weight),
            loop(count, lambda n: scratch.put(n * (job.channels + 1) + job.channels + _SCORES_START, weight(n))),
            named([job.totals.at(z, y, x), length, tirx.Div(length, index(width))], added),
        )

    return Work(job.extents[:2], lambda z, y: _in_blocks(job.extents[2], functools.partial(block, z, y)))


def judge(arguments: Arguments, features: Features | None, has_head: bool, width: int) -> Work:
    source, job, scratch = Source(arguments, features, has_head), Judging(arguments), arguments.memory("scratch")

    def voxel(n: Expr) -> Statement:
        first = n * (job.classes + 1) + _SCORES_START
        return job.judge(lambda check: loop(job.classes, lambda c: check(c, scratch[first + c])))

    def block(z: Expr, y: Expr, x: Expr, count: Expr) -> Statement:
        return steps(
            _gathered(source, scratch, [z, y, x], count, job.classes, width, lambda _: real(1)), loop(count, voxel)
        )

    return Work(job.extents[:2], lambda z, y: _in_blocks(job.extents[2], functools.partial(block, z, y)))


def finish(arguments: Arguments, features: Features | None, width: int) -> Work:
    """It may read a vector past the last total."""
    job, scratch = Finishing(arguments, features is not None), arguments.memory("scratch")
    totals = job.totals

    def block(z: Expr, y: Expr, largest: Memory, x: Expr, count: Expr) -> Statement:
        def write(n: Expr, column: Expr, scores: Expr) -> Statement:
            return steps(
                job.piece.put(job.piece.at(z, y, x + n) + column, scores),
                largest.put(0, tirx.max(largest.vector(0, width), magnitude_bits(scores))),
            )

        def each_voxel(body: Callable[[Expr, Expr, Expr], Statement]) -> Statement:
            def voxel(n: Expr, first: Expr) -> Statement:
                return named([totals[first + job.channels]], lambda weight: body(n, first, weight))

            return loop(count, lambda n: named([totals.at(z, y, x + n)], functools.partial(voxel, n)))

        def padded(n: Expr, first: Expr, weight: Expr) -> Statement:
            def vector(column: Expr) -> Statement:
                is_class = tirx.Ramp(whole(0), whole(1), width) < _spread(
                    (job.channels - column).astype("int32"), width
                )
                total = tirx.Select(is_class, totals.vector(first + column, width), _spread(totals[first], width))
                return named([total / _spread(weight, width)], lambda scores: write(n, column, scores))

            return loop(job.groups, lambda group: vector(group * width))

        if job.matrix is None or not features:
            return each_voxel(padded)
        channels = features.channels

        def mean(n: Expr, first: Expr, weight: Expr) -> Statement:
            return _over_channels(channels, width, lambda c: scratch.put(n * channels + c, totals[first + c] / weight))

        return steps(each_voxel(mean), _head(job.matrix, channels, scratch, count, job.groups, width, write))

    def row(z: Expr, y: Expr, largest: Memory) -> Statement:
        return steps(
            largest.put(0, _spread(whole(0), width)),
            _in_blocks(job.extents[2], functools.partial(block, z, y, largest)),
            _folded(largest, width, tirx.max),
            job.check(largest[0]),
        )

    return Work(job.extents[:2], lambda z, y: local(width, "int32", functools.partial(row, z, y)))


def _winner(score: Score, vectors: Expr, width: int, use: Callable[[Expr], Statement]) -> Statement:
    """The first of the highest classes. `score` gives the vector that starts at a class."""

    def higher(a: Expr, b: Expr) -> Expr:
        return tirx.Select(a > b, a, b)

    def contest(best: Memory, top: Memory, winners: Memory) -> Statement:
        def classes(first: Expr) -> Expr:
            return tirx.Ramp(whole(0), whole(1), width) + _spread(first.astype("int32"), width)

        def challenge(first: Expr, scores: Expr) -> Statement:
            return steps(
                winners.put(0, tirx.Select(scores > best.vector(0, width), classes(first), winners.vector(0, width))),
                best.put(0, higher(scores, best.vector(0, width))),
            )

        def later(n: Expr) -> Statement:
            return named([score((n + 1) * width)], functools.partial(challenge, (n + 1) * width))

        is_beaten = best.vector(0, width) < top.vector(0, width)
        return steps(
            best.put(0, score(index(0))),
            winners.put(0, classes(index(0))),
            loop(vectors - 1, later),
            top.put(0, best.vector(0, width)),
            _folded(top, width, higher),
            winners.put(0, tirx.Select(is_beaten, _spread(whole(MOST_CLASSES), width), winners.vector(0, width))),
            _folded(winners, width, tirx.min),
            use(winners[0]),
        )

    return local(
        width,
        "float32",
        lambda best: local(width, "float32", lambda top: local(width, "int32", functools.partial(contest, best, top))),
    )


def _by_rows(job: Restoring, row: Memory, width: int, rest: Callable[[Expr, Expr], Statement]) -> Work:
    """Interpolates the piece along the first two axes, into the scratch. Its rows have no gaps."""

    def interpolated(taps: Sequence[Tap]) -> Statement:
        def vector(at: Expr) -> Statement:
            return row.put(at, mixed(taps, lambda start: job.piece.vector(start + at, width)))

        return loop(pieces(job.piece_width * job.padded, width), lambda n: vector(n * width))

    return Work(job.extents[:2], lambda z, y: steps(job.between([z, y], interpolated), rest(z, y)))


def paint(arguments: Arguments, width: int) -> Work:
    return voxels.paint(arguments, functools.partial(_restored, arguments, width))


def sample(arguments: Arguments, width: int) -> Work:
    return voxels.sample(arguments, functools.partial(_restored, arguments, width))


def _restored(
    arguments: Arguments, width: int, job: Restoring, keep: Callable[[Sequence[Expr], Score], Statement]
) -> Work:
    row = arguments.memory("scratch")

    def voxel(z: Expr, y: Expr, x: Expr) -> Statement:
        return keep([z, y, x], lambda c: mixed(job.taps(2, x), lambda at: row[at * job.padded + c]))

    return _by_rows(job, row, width, lambda z, y: loop(job.extents[2], functools.partial(voxel, z, y)))


def label(arguments: Arguments, width: int) -> Work:
    """A mean with positive weights keeps an order, so between two voxels with one winner nothing is interpolated."""
    job, row = Restoring(arguments, "uint8"), arguments.memory("scratch")
    vectors = pieces(job.padded, width)

    def winner_of(at: Expr) -> Statement:
        def note(winner: Expr) -> Statement:
            return row.put(at + ROW_FLOATS, tirx.reinterpret("float32", winner))

        return _winner(lambda first: row.vector(at * job.padded + first, width), vectors, width, note)

    def voxel(z: Expr, y: Expr, x: Expr) -> Statement:
        taps, write = job.taps(2, x), functools.partial(job.write_label, [z, y, x])

        def score(first: Expr) -> Expr:
            return mixed(taps, lambda at: row.vector(at * job.padded + first, width))

        return named(
            [tirx.reinterpret("int32", row[tap.place + ROW_FLOATS]) for tap in taps],
            lambda low, high: either(tirx.EQ(low, high), write(low), _winner(score, vectors, width, write)),
        )

    def labelled(z: Expr, y: Expr) -> Statement:
        return steps(loop(job.piece_width, winner_of), loop(job.extents[2], functools.partial(voxel, z, y)))

    return _by_rows(job, row, width, labelled)


def cut(arguments: Arguments, width: int) -> Work:
    return _by_voxels(voxels.cut(arguments), arguments)


def activate(arguments: Arguments, width: int) -> Work:
    return _by_voxels(voxels.activate(arguments), arguments)


def _by_voxels(work: Work, arguments: Arguments) -> Work:
    """A kernel of `voxels.py` as it is, with any vectors left to LLVM."""
    arguments.memory("scratch")

    def rest(*position: Expr) -> Statement:
        if len(position) == len(work.extents):
            return work.body(*position)
        return loop(work.extents[len(position)], lambda at: rest(*position, at))

    return Work(work.extents[:2], rest)
