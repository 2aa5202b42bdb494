"""Layers, as `layers.toml` describes them."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxc.ir.operators import Convolution, TransposedConvolution
from voxc_runtime import VoxcError

REFERENCE_LAYERS = Path(__file__).with_name("layers.toml")
_DEFAULTS = {"channels": None, "size": None, "kernel": 3, "stride": 1, "dilation": 1, "groups": 1, "transposed": False}


@dataclass(frozen=True)
class Layer:
    name: str
    group: str
    operator: Convolution


def read_layers(path: Path, names: Sequence[str] = ()) -> list[Layer]:
    """The file's layers with these names or in these groups; all of them if there are no names."""
    try:
        groups = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise VoxcError(f"cannot read {path} as TOML in UTF-8: {error}") from error
    layers = []
    for group, entries in groups.items():
        if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
            raise VoxcError(f"in {path}, '{group}' is not a [group] of layers; follow {REFERENCE_LAYERS}")
        for name, entry in entries.items():
            try:
                layers.append(Layer(name, group, _operator(entry)))
            except ValueError as error:
                raise VoxcError(f"in {path}, the layer '{name}' is wrong: {error}") from error
    known = [*groups, *(layer.name for layer in layers)]
    if unknown := [name for name in names if name not in known]:
        raise VoxcError(f"{path} has no layer or group '{unknown[0]}'; choose from {', '.join(known)}")
    chosen = [layer for layer in layers if not names or layer.name in names or layer.group in names]
    if not chosen:
        raise VoxcError(f"{path} has no layers to time; follow {REFERENCE_LAYERS}")
    return chosen


def _operator(entry: dict[str, Any]) -> Convolution:
    if unknown := sorted(entry.keys() - _DEFAULTS.keys()):
        raise ValueError(f"the key '{unknown[0]}' is unknown; the keys are {', '.join(_DEFAULTS)}")
    entry = _DEFAULTS | entry
    if not isinstance(entry["transposed"], bool):
        raise ValueError("'transposed' must be true or false")

    def numbers(key: str, count: int) -> tuple[int, ...]:
        values = entry[key] if isinstance(entry[key], list) else [entry[key]] * count
        if len(values) != count or not all(type(value) is int and value > 0 for value in values):
            raise ValueError(f"'{key}' must be a positive whole number, or a list of {count}")
        return tuple(values)

    channels, filters = numbers("channels", 2)
    kernel, dilation = numbers("kernel", 3), numbers("dilation", 3)
    padding = tuple(gap * (taps - 1) // 2 for taps, gap in zip(kernel, dilation))
    return (TransposedConvolution if entry["transposed"] else Convolution)(
        batch=1,
        channels=channels,
        filters=filters,
        volume=numbers("size", 3),
        kernel=kernel,
        stride=numbers("stride", 3),
        dilation=dilation,
        before=padding,
        after=padding,
        groups=numbers("groups", 1)[0],
    )
