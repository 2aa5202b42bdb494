"""How voxc's time grows with the volume."""

import math
from dataclasses import dataclass, replace

from .layer_file import REFERENCE_LAYERS, read_layers
from .layers import checked_layer
from .measure import FLOAT32, Settings, Side, time_in_turns
from .models import checked_network

_GROWTH = (2, 2, 2.5)
_UNET_VOLUME = (64, 64, 64)  # from 96 a side, the larger float64 reference would need some 20 GB


@dataclass(frozen=True)
class Scaling:
    name: str
    volumes: list[tuple[int, ...]]  # the small one, then the large
    ms: list[float]
    error: float
    ratio: float  # of the times, at exactly ten times the voxels


def benchmark_scaling(name: str, settings: Settings) -> Scaling:
    """`name` is "unet" or a reference layer."""
    settings = replace(settings, peers=())
    layer = None if name == "unet" else read_layers(REFERENCE_LAYERS, [name])[0]
    small = layer.operator.volume if layer else _UNET_VOLUME
    large = tuple(round(size * factor) for size, factor in zip(small, _GROWTH))

    def checked(volume: tuple[int, ...]) -> tuple[list[Side], list[float]]:
        if layer:
            return checked_layer(replace(layer, operator=replace(layer.operator, volume=volume)), settings)
        return checked_network(name, settings, volume)[FLOAT32][:2]

    (small_sides, small_errors), (large_sides, large_errors) = checked(small), checked(large)
    errors = small_errors + large_errors
    timings = time_in_turns(small_sides + large_sides, errors, settings.rounds)
    ms = [min(timing.ms for timing in part) for part in (timings[: len(small_sides)], timings[len(small_sides) :])]
    ratio = ms[1] / ms[0] * 10 * math.prod(small) / math.prod(large)
    return Scaling(layer.name if layer else name, [small, large], ms, max(errors), ratio)
