"""The job's kernels, a voxel at a time. A GPU gives each voxel a thread; `rows.py` has a processor's faster forms.

A *total* is a voxel's weighted sum of scores or features, followed by the sum of its weights. A *piece* holds blended
scores, and repeats each voxel's first class up to a multiple of the lanes, so that a vector needs no mask.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from ..ir.program import Features
from ..schedules.loops import Statement, loop, unrolled, when
from ..te_ops import functions
from ..te_ops.scalars import evaluate
from ..te_ops.stages import Expr, index
from .statements import Arguments, Memory, Work, either, local, named, pieces, real, steps, whole

LANES = 8  # the classes of one thread, which share its loads of the features
Score = Callable[[Expr], Expr]  # of a class

_INFINITY_BITS = 0x7F800000


def cut(arguments: Arguments) -> Work:
    """Copies a box through a table for each axis, which pads and mirrors it. An entry of -1 gives zeros."""
    target, source = arguments.memory("target", axes=4), arguments.memory("source", axes=4)
    tables = [arguments.memory(f"table{axis}", "int32", 1) for axis in range(3)]

    def element(z: Expr, y: Expr, x: Expr, channel: Expr) -> Statement:
        def copy(*place: Expr) -> Statement:
            to = target.at(z, y, x, channel)
            is_inside = functools.reduce(tirx.min, place) >= 0
            return either(is_inside, target.put(to, source[source.at(*place, channel)]), target.put(to, real(0)))

        return named([table.offset(table.at(at)) for table, at in zip(tables, (z, y, x))], copy)

    return Work(arguments.integers(4), element)


class Resampling:
    """Multiplies one axis of a box by a sparse matrix, in float64, and clips the result.

    The source's stride along that axis is `step`, and 0 among its own.
    """

    def __init__(self, arguments: Arguments) -> None:
        self.target, self.source, self.low, self.high = (
            arguments.memory(name, axes=3) for name in ("target", "source", "low", "high")
        )
        self.starts, self.columns = arguments.memory("starts", "int32"), arguments.memory("columns", "int32")
        self.weights = arguments.memory("weights", "float64")
        self.axis, self.step = arguments.integers(2)
        self.extents = arguments.integers(3)

    def taps(self, position: Sequence[Expr], add: Callable[[Expr, Expr], Statement]) -> Statement:
        """`add` gets each offset in the source, and its weight."""
        z, y, x = position
        row = tirx.Select(tirx.EQ(self.axis, index(0)), z, tirx.Select(tirx.EQ(self.axis, index(1)), y, x))

        def over(first: Expr, end: Expr, origin: Expr) -> Statement:
            return loop(
                end - first,
                lambda tap: named(
                    [origin + self.columns.offset(first + tap) * self.step, self.weights[first + tap]], add
                ),
            )

        return named([self.starts.offset(row), self.starts.offset(row + 1), self.source.at(*position)], over)

    def write(self, position: Sequence[Expr], total: Expr) -> Statement:
        def clipped(value: Expr, low: Expr, high: Expr) -> Statement:
            result = tirx.Select(value < low, low, tirx.Select(value > high, high, value))
            return self.target.put(self.target.at(*position), result)

        return named(
            [total.astype("float32"), *(bound[bound.at(*position)] for bound in (self.low, self.high))], clipped
        )

    def voxel(self, *position: Expr) -> Statement:
        def summed(total: Memory) -> Statement:
            return steps(
                total.put(0, tirx.const(0, "float64")),
                self.taps(
                    position, lambda at, weight: total.put(0, total[0] + self.source[at].astype("float64") * weight)
                ),
                self.write(position, total[0]),
            )

        return local(1, "float64", summed)


def resample(arguments: Arguments) -> Work:
    resampling = Resampling(arguments)
    return Work(resampling.extents, resampling.voxel)


class Source:
    """What a pass of the network leaves: its scores, or the features that its head would read."""

    def __init__(self, arguments: Arguments, features: Features | None, has_head: bool) -> None:
        self.features = features
        self.values = arguments.memory("source", functions.storage_dtype(features.dtype if features else "float32"), 4)
        self._operands = [arguments.memory(f"operand{n}") for n in range(len(features.steps) if features else 0)]
        self.matrix = arguments.memory("matrix", axes=1) if has_head else None  # the bias is its last row

    def value(self, voxel: Expr, channel: Expr) -> Expr:
        """`voxel` is an offset."""
        if not self.features:
            return self.values[voxel + channel * self.values.strides[3]]
        stored = functions.widen(self.values[voxel + channel], self.features.dtype)
        operands = [operand[channel * step] for operand, step in zip(self._operands, self.features.steps)]
        return evaluate(self.features.prologue, [stored, *operands])

    def group(self, voxel: Expr, first: Expr, count: Expr, use: Callable[[Expr, Expr], Statement]) -> Statement:
        """`use` gets each of the `LANES` channels from `first` that is below `count`, and its value."""
        if self.matrix is None or not self.features:
            return _in_group(first, count, lambda channel, _: use(channel, self.value(voxel, channel)))
        return _head(
            self.matrix,
            self.features.channels,
            first,
            lambda channel: self.value(voxel, channel),
            lambda scores: _in_group(first, count, lambda channel, lane: use(channel, scores[lane])),
        )


def _in_group(first: Expr, count: Expr, body: Callable[[Expr, Expr], Statement]) -> Statement:
    return unrolled([LANES], lambda at: when(first + at[0] < count, body(first + at[0], at[0])))


def _head(matrix: Memory, channels: int, first: Expr, feature: Score, use: Callable[[Memory], Statement]) -> Statement:
    def multiplied(scores: Memory, factor: Memory) -> Statement:
        def each(value: Callable[[Expr], Expr]) -> Statement:
            return unrolled([LANES], lambda at: scores.put(at[0], value(at[0])))

        def add(channel: Expr) -> Statement:
            row = matrix.at(channel) + first
            return steps(factor.put(0, feature(channel)), each(lambda n: scores[n] + factor[0] * matrix[row + n]))

        return steps(each(lambda n: matrix[matrix.at(index(channels)) + first + n]), loop(channels, add), use(scores))

    return local(LANES, "float32", lambda scores: local(1, "float32", lambda factor: multiplied(scores, factor)))


class Weighing:
    """Adds a box of a window to the totals, `times` over. The totals of a row lie end to end."""

    def __init__(self, arguments: Arguments) -> None:
        self.totals, self._weights = arguments.memory("totals", axes=3), arguments.memory("weights", axes=3)
        self._times, self.channels, self.groups = arguments.real(), arguments.integer(), arguments.integer()
        self.extents = arguments.integers(3)

    def weight(self, *position: Expr) -> Expr:
        return self._weights[self._weights.at(*position)] * self._times


def weigh(arguments: Arguments, features: Features | None, has_head: bool) -> Work:
    source, job = Source(arguments, features, has_head), Weighing(arguments)

    def thread(z: Expr, y: Expr, x: Expr, group: Expr) -> Statement:
        def added(voxel: Expr, total: Expr, weight: Expr) -> Statement:
            def add(channel: Expr, value: Expr) -> Statement:
                return job.totals.put(total + channel, job.totals[total + channel] + value * weight)

            counted = when(tirx.EQ(group, index(0)), add(job.channels, real(1)))
            return steps(source.group(voxel, group * LANES, job.channels, add), counted)

        return named([source.values.at(z, y, x), job.totals.at(z, y, x), job.weight(z, y, x)], added)

    return Work([*job.extents, job.groups], thread)


class Judging:
    """Sets a flag unless every voxel is surely background: its scores stay below a limit.

    With `has_background`, the first class is that, and the limit is for the lead of each other class over it.
    """

    def __init__(self, arguments: Arguments) -> None:
        self._flag, self._limit = arguments.memory("flag", "int32"), arguments.real()
        self._has_background, self.classes = arguments.integers(2)
        self.extents = arguments.integers(3)

    def judge(self, each_class: Callable[[Callable[[Expr, Expr], Statement]], Statement]) -> Statement:
        def judged(kept: Memory) -> Statement:
            def check(channel: Expr, score: Expr) -> Statement:
                doubted = either(kept[1] - kept[0] < self._limit, tirx.Evaluate(0), self._flag.put(0, whole(1)))
                return steps(kept.put(1, score), either(channel < self._has_background, kept.put(0, kept[1]), doubted))

            return steps(kept.put(0, real(0)), each_class(check))

        return local(2, "float32", judged)


def judge(arguments: Arguments, features: Features | None, has_head: bool) -> Work:
    source, job = Source(arguments, features, has_head), Judging(arguments)

    def voxel(*position: Expr) -> Statement:
        at, groups = source.values.at(*position), pieces(job.classes, LANES)
        return job.judge(lambda check: loop(groups, lambda group: source.group(at, group * LANES, job.classes, check)))

    return Work(job.extents, voxel)


class Finishing:
    """Divides totals by their weights, into a piece, and applies the head to features.

    A score that is not finite sets a flag.
    """

    def __init__(self, arguments: Arguments, has_head: bool) -> None:
        self.piece, self.totals = arguments.memory("piece", axes=3), arguments.memory("totals", axes=3)
        self.matrix = arguments.memory("matrix", axes=1) if has_head else None
        self._flag = arguments.memory("flag", "int32")
        self.channels, self.groups = arguments.integers(2)
        self.extents = arguments.integers(3)

    def check(self, magnitude: Expr) -> Statement:
        return when(magnitude >= whole(_INFINITY_BITS), self._flag.put(0, whole(1)))


def magnitude_bits(value: Expr) -> Expr:
    """They are ordered as the magnitudes are, with an infinity and then the NaNs last."""
    return tirx.reinterpret(str(value.ty.dtype).replace("float", "int"), value) & whole(0x7FFFFFFF)


def finish(arguments: Arguments, features: Features | None) -> Work:
    job = Finishing(arguments, features is not None)

    def thread(z: Expr, y: Expr, x: Expr, group: Expr) -> Statement:
        def divided(total: Expr, first: Expr) -> Statement:
            def write(score: Score) -> Statement:
                def one(lane: Expr, value: Expr) -> Statement:
                    return steps(
                        job.piece.put(job.piece.at(z, y, x) + first + lane, value), job.check(magnitude_bits(value))
                    )

                return unrolled([LANES], lambda at: named([score(at[0])], functools.partial(one, at[0])))

            def mean(channel: Expr) -> Expr:
                return job.totals[total + channel] / job.totals[total + job.channels]

            if job.matrix and features:
                return _head(job.matrix, features.channels, first, mean, lambda scores: write(scores.__getitem__))
            return write(lambda lane: mean(tirx.Select(first + lane < job.channels, first + lane, index(0))))

        return named([job.totals.at(z, y, x), group * LANES], divided)

    return Work([*job.extents, job.groups], thread)


def activate(arguments: Arguments) -> Work:
    """Takes a piece's softmax, or else its sigmoid, in place."""
    piece = arguments.memory("piece", axes=3)
    is_softmax, classes, padded = arguments.integers(3)

    def voxel(first: Expr, kept: Memory) -> Statement:
        def change(function: Callable[[Expr], Expr]) -> Statement:
            return loop(padded, lambda n: piece.put(first + n, functions.let(piece[first + n], function)))

        def fold(start: Expr, function: Callable[[Expr, Expr], Expr]) -> Statement:
            return steps(kept.put(0, start), loop(classes, lambda n: kept.put(0, function(kept[0], piece[first + n]))))

        softmax = steps(
            fold(piece[first], functions.greater),
            change(lambda score: functions.let(score - kept[0], functions.decay)),
            fold(real(0), operator.add),
            change(lambda power: power / kept[0]),
        )
        return either(is_softmax > 0, softmax, change(functions.sigmoid))

    return Work(
        arguments.integers(3),
        lambda *position: local(1, "float32", lambda kept: named([piece.at(*position)], lambda at: voxel(at, kept))),
    )


@dataclass(frozen=True)
class Tap:
    place: Expr  # in the piece
    weight: Expr


class Restoring:
    """Interpolates a piece at the voxels of a box of the scan, and keeps a label or the scores.

    Each axis has a table with four words for each voxel: its two neighbours, and then the bits of their weights.
    """

    def __init__(self, arguments: Arguments, dtype: str) -> None:
        self.result, self.piece = arguments.memory("result", dtype, 4), arguments.memory("piece", axes=3)
        self._tables = [arguments.memory(f"table{axis}", "int32") for axis in range(3)]
        self._origins = arguments.integers(3)  # of the piece
        self.classes, self.padded, self.piece_width = arguments.integers(3)
        self.extents = arguments.integers(3)

    def taps(self, axis: int, at: Expr) -> list[Tap]:
        table = self._tables[axis]
        return [
            Tap(
                table.offset(at * 4 + side) - self._origins[axis], tirx.reinterpret("float32", table[at * 4 + 2 + side])
            )
            for side in range(2)
        ]

    def between(self, position: Sequence[Expr], body: Callable[[Sequence[Tap]], Statement]) -> Statement:
        """`body` gets the offset in the piece, and the weight, of each neighbour along the first axes."""
        corners = [Tap(index(0), real(1))]
        for axis, at in enumerate(position):
            corners = [
                Tap(corner.place + tap.place * self.piece.strides[axis], corner.weight * tap.weight)
                for corner in corners
                for tap in self.taps(axis, at)
            ]
        values = [value for corner in corners for value in (corner.place, corner.weight)]
        return named(values, lambda *names: body(list(map(Tap, names[::2], names[1::2]))))

    def voxels(self, keep: Callable[[Sequence[Expr], Score], Statement]) -> Work:
        def voxel(*position: Expr) -> Statement:
            return self.between(
                position, lambda taps: keep(position, lambda n: mixed(taps, lambda at: self.piece[at + n]))
            )

        return Work(self.extents, voxel)

    def write_label(self, position: Sequence[Expr], label: Expr) -> Statement:
        """The result's last stride leads to a label's high byte, and is 0 if it has none."""
        at = self.result.at(*position)
        high, low = ((label >> whole(shift)).astype("uint8") for shift in (8, 0))
        return steps(self.result.put(at + self.result.strides[3], high), self.result.put(at, low))


def mixed(taps: Sequence[Tap], value: Callable[[Expr], Expr]) -> Expr:
    """Neighbours are added in pairs, so that two halves with equal values give exactly that value."""
    terms = [value(tap.place) * tap.weight for tap in taps]
    while len(terms) > 1:
        terms = list(map(operator.add, terms[::2], terms[1::2]))
    return terms[0]


Schedule = Callable[[Restoring, Callable[[Sequence[Expr], Score], Statement]], Work]


def label(arguments: Arguments) -> Work:
    """The first of the highest classes wins."""
    job = Restoring(arguments, "uint8")

    def keep(position: Sequence[Expr], score: Score) -> Statement:
        def best_of(best: Memory, winner: Memory) -> Statement:
            def challenge(n: Expr, value: Expr) -> Statement:
                return when(
                    tirx.any(n < 1, value > best[0]), steps(best.put(0, value), winner.put(0, n.astype("int32")))
                )

            contest = loop(job.classes, lambda n: named([score(n)], functools.partial(challenge, n)))
            return steps(best.put(0, real(0)), contest, job.write_label(position, winner[0]))

        return local(1, "float32", lambda best: local(1, "int32", lambda winner: best_of(best, winner)))

    return job.voxels(keep)


def paint(arguments: Arguments, schedule: Schedule = Restoring.voxels) -> Work:
    """Each class paints its label, in order, where it is above a threshold."""
    job = Restoring(arguments, "uint8")
    labels, threshold = arguments.memory("labels", "int32"), arguments.real()

    def keep(position: Sequence[Expr], score: Score) -> Statement:
        def painted(last: Memory) -> Statement:
            strokes = loop(job.classes, lambda n: last.put(0, tirx.Select(score(n) > threshold, labels[n], last[0])))
            return steps(last.put(0, whole(0)), strokes, job.write_label(position, last[0]))

        return local(1, "int32", painted)

    return schedule(job, keep)


def sample(arguments: Arguments, schedule: Schedule = Restoring.voxels) -> Work:
    """Keeps the scores themselves."""
    job = Restoring(arguments, "float32")
    return schedule(job, lambda at, score: loop(job.classes, lambda n: job.result.put(job.result.at(*at, n), score(n))))


def add_fold(arguments: Arguments) -> Work:
    """Adds one more fold's result to the total, and divides that: by 1, or after the last fold by their number."""
    total, result, divisor = arguments.memory("total"), arguments.memory("result"), arguments.real()
    return Work(arguments.integers(1), lambda at: total.put(at, (total[at] + result[at]) / divisor))
