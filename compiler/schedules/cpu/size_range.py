"""The default of an open convolution on a processor, whose one packing of the weights must serve many volumes."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace

from voxc_runtime import ArgumentError

from ...ir.kernel import Kernel
from ...ir.sizes import Named, Sampled, Size, at_sizes, atoms, typical
from ...target import CpuTarget
from ..template import Template

_REACH = 3  # the volumes run from a third of the typical one's voxels to three times as many
_STEPS = 3  # each way; with fewer, a tile would win because it happens to divide them
_TYPICAL_WEIGHT = 3  # a third of the calls are taken to be at the typical volume itself


def for_nearby_sizes(defaults: Sequence[Template], kernel: Kernel, target: CpuTarget) -> Template:
    """The knobs that lose least, at the volumes around the typical one, against the best for each.

    They are of these defaults' templates. Estimates rank knobs more surely than templates, so those should be few.
    """
    samples, usual = nearby_kernels(kernel), typical(kernel)
    weights = [_TYPICAL_WEIGHT if sample == usual else 1 for sample in samples]

    @functools.cache
    def cycles(knobs: Template) -> list[float]:
        return [knobs.cycles(sample, target) for sample in samples]

    def ranked(candidates: Sequence[Template]) -> list[Template]:
        legal = [knobs for knobs in dict.fromkeys(candidates) if knobs.is_legal(usual, target)]
        least = list(map(min, zip(*map(cycles, legal))))

        def loss(knobs: Template) -> float:
            """In squares, so that a large loss at one volume counts for more than a small one at all."""
            return sum(weight * (ours / best) ** 2 for weight, ours, best in zip(weights, cycles(knobs), least))

        return sorted(legal, key=loss)

    ends = (knobs.default(end, target) for knobs in dict.fromkeys(defaults) for end in (samples[0], samples[-1]))
    best = ranked([*defaults, *ends])
    return ranked([*best, *(other for knobs in best[:2] for other in knobs.with_each_tile(usual, target))])[0]


def nearby_kernels(kernel: Kernel) -> list[Kernel]:
    """At volumes in rising order, with all of the open axes scaled alike."""
    volume = kernel.convolution.volume
    names = {atom for size in volume for atom in atoms(size) if isinstance(atom, Named)}
    open_axes = sum(isinstance(size, Size) for size in volume)
    found = []
    for step in range(-_STEPS, _STEPS + 1):
        scale = _REACH ** (step / _STEPS / open_axes)
        with contextlib.suppress(ArgumentError):  # a volume that is too small for the layer
            sample = at_sizes(kernel, {name.name: round(name.typical * scale) for name in names})
            sizes = zip(sample.convolution.volume, volume)
            marked = tuple(Sampled(size) if isinstance(given, Size) else size for size, given in sizes)
            found.append(replace(sample, operator=replace(sample.convolution, volume=marked)))
    return found
