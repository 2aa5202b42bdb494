"""A transposed convolution as stride-1 convolutions, one for each class of output phases. No zero is multiplied."""

import itertools
import math
from dataclasses import dataclass, replace

from .kernel import Phases
from .operators import Convolution, TransposedConvolution
from .sizes import bounds, larger


@dataclass(frozen=True)
class _Run:
    """Neighbouring phases of one axis that read the same inputs."""

    phases: Phases
    taps: int
    dilation: int
    before: int
    after: int


def _runs(apart: bool, size: int, out_size: int, taps: int, stride: int, dilation: int, crop: int) -> list[_Run]:
    """Input i reaches output `i * stride + tap * dilation - crop`; its phase is `tap * dilation % stride`."""
    common = math.gcd(stride, dilation)
    tap_step, gap = stride // common, dilation // common
    classes: list[list[int]] = []  # the first tap of each phase
    for first in range(min(taps, tap_step)):
        same_taps = classes and len(range(first, taps, tap_step)) == len(range(classes[-1][0], taps, tap_step))
        if dilation == 1 and same_taps and not apart:
            classes[-1].append(first)
        else:
            classes.append([first])

    runs = []
    for firsts in classes:
        own_taps = range(firsts[0], taps, tap_step)
        origin = firsts[0] * dilation - crop  # where input 0 lands through the first tap
        lowest = -((origin + len(firsts) - 1) // stride)
        highest = (out_size - 1 - origin) // stride
        if bounds(highest)[1] >= lowest:
            highest = larger(highest, lowest)  # at a size where these phases have no output, one lands outside
            phases = Phases(len(firsts), origin + lowest * stride, stride, own_taps[-1], -tap_step)
            runs.append(_Run(phases, len(own_taps), gap, (len(own_taps) - 1) * gap - lowest, highest - (size - 1)))
    return runs


def by_phase(operator: TransposedConvolution) -> list[tuple[Convolution, tuple[Phases, ...]]]:
    axes = zip(
        operator.volume, operator.out_volume, operator.kernel, operator.stride, operator.dilation, operator.before
    )
    plain = Convolution(
        batch=operator.batch,
        channels=operator.channels,
        filters=operator.filters,
        groups=operator.groups,
        volume=operator.volume,
        kernel=(1, 1, 1),
    )
    parts = []
    for runs in itertools.product(*(_runs(operator.apart, *axis) for axis in axes)):
        phases, kernel, dilation, before, after = zip(*(vars(run).values() for run in runs))
        parts.append((replace(plain, kernel=kernel, dilation=dilation, before=before, after=after), phases))
    return parts


def leaves_gaps(operator: TransposedConvolution) -> bool:
    """Whether some phases have no tap, so that no part writes them."""
    axes = zip(operator.kernel, operator.stride, operator.dilation)
    return any(taps < stride or math.gcd(stride, dilation) > 1 for taps, stride, dilation in axes)
