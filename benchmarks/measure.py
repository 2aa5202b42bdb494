"""The method: check every side's result, then time the sides in turns."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from voxc_runtime import Module, VoxcError
from voxc_runtime._arrays import Array
from voxc_runtime._measuring.accuracy import network_limit, relative_error

VOXC, PYTORCH, ONNX_RUNTIME, OPENVINO = "voxc", "PyTorch", "ONNX Runtime", "OpenVINO"
PEERS = (PYTORCH, ONNX_RUNTIME, OPENVINO)
FLOAT32, BFLOAT16 = "float32", "bfloat16"

PAUSE = 0.3  # seconds between sides: an idle pool spins, and would halve the next side's speed
TURN = 0.2  # seconds; a turn is at least this long, and at least CALLS calls
CALLS = 3
PEER_LIMIT = 1e-3  # past this a peer is not computing the same thing in float32
OVER_PEERS = 1.5  # how many times the peers' error voxc may have in bfloat16


@dataclass(frozen=True)
class Settings:
    threads: int
    rounds: int = 3
    algorithm: str = "auto"
    peers: tuple[str, ...] = PEERS


@dataclass(frozen=True, eq=False)
class Side:
    """One way for one library to do the work."""

    library: str
    variant: str
    call: Callable[[], Sequence[Array]]  # gives the outputs, with their axes in PyTorch's order
    module: Module | None = None  # voxc's


@dataclass(frozen=True)
class Timing:
    library: str
    variant: str
    error: float
    ms: float
    ms_by_round: list[float]


@dataclass
class Result:
    name: str
    group: str
    reference: str  # what the errors are against
    timings: list[Timing]
    facts: dict[str, float] = field(default_factory=dict)
    shape: str = ""  # a layer's
    precision: str = FLOAT32

    def best(self, *libraries: str) -> Timing | None:
        chosen = (timing for timing in self.timings if timing.library in libraries)
        return min(chosen, key=lambda timing: timing.ms, default=None)

    @property
    def ratio(self) -> float | None:
        """How many times faster voxc is than the fastest peer."""
        ours, theirs = self.best(VOXC), self.best(*PEERS)
        return theirs.ms / ours.ms if ours and theirs else None


def check(name: str, sides: Sequence[Side], reference: Sequence[Array], limit: float) -> list[float]:
    """Each side's error. Raises if one is wrong."""
    errors = errors_of(sides, reference)
    any_side_limit = max(PEER_LIMIT, limit)
    pytorch = [error for side, error in zip(sides, errors) if side.library == PYTORCH]
    limit = max(limit, min(pytorch, default=0.0))  # cancellation can put float32 itself past the limit
    for side, error in zip(sides, errors):
        problem = _problem(name, side, error, limit)
        if error > any_side_limit or (side.library == VOXC and error > limit):
            raise VoxcError(f"{problem}, so nothing was timed")
        if error > limit:
            warnings.warn(f"{problem}; it still counts as a peer", stacklevel=1)
    return errors


def check_bfloat16(name: str, sides: Sequence[Side], reference: Sequence[Array]) -> list[float]:
    """Each side's error. Raises if one is wrong, as voxc is with over 1.5 times the larger error of the peers."""
    errors, any_side_limit = errors_of(sides, reference), network_limit(FLOAT32, BFLOAT16)
    of_peers = max(error for side, error in zip(sides, errors) if side.library != VOXC)
    for side, error in zip(sides, errors):
        limit = min(any_side_limit, OVER_PEERS * of_peers) if side.library == VOXC else any_side_limit
        if error > limit:
            raise VoxcError(f"{_problem(name, side, error, limit)}, so nothing was timed")
    return errors


def errors_of(sides: Sequence[Side], reference: Sequence[Array]) -> list[float]:
    return [max(relative_error(*pair) for pair in zip(side.call(), reference, strict=True)) for side in sides]


def _problem(name: str, side: Side, error: float, limit: float) -> str:
    return f"{name}: {side.library} ({side.variant}) has an error of {error:.1e}, over the limit of {limit:.1e}"


def time_in_turns(
    sides: Sequence[Side], errors: Sequence[float], rounds: int, pause: float | None = None
) -> list[Timing]:
    by_round = [[1000 * _fastest_call(side, pause or PAUSE) for side in sides] for _ in range(rounds)]
    return [
        Timing(side.library, side.variant, error, min(ms), list(ms))
        for side, error, ms in zip(sides, errors, zip(*by_round), strict=True)
    ]


def _fastest_call(side: Side, pause: float) -> float:
    time.sleep(pause)
    seconds: list[float] = []
    while len(seconds) < CALLS or sum(seconds) < TURN:
        start = time.perf_counter()
        side.call()
        seconds.append(time.perf_counter() - start)
    return min(seconds)
