"""Layers, as `layers.toml` describes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxc.ir.operators import Convolution, TransposedConvolution
from voxc_runtime import VoxcError
from voxc_runtime._toolchain import format_shape, read_toml

REFERENCE_LAYERS = Path(__file__).with_name("layers.toml")
_DEFAULTS = {"channels": None, "size": None, "kernel": 3, "stride": 1, "dilation": 1, "groups": 1, "transposed": False}


@dataclass(frozen=True)
class Layer:
    name: str
    group: str
    operator: Convolution

    @property
    def shape(self) -> str:
        """All that tells it from another layer, as "32>64 3x3x3 stride 2x2x2 on 64x64x64"."""
        operator = self.operator
        words = ["transposed"] * isinstance(operator, TransposedConvolution)
        words += [f"{operator.channels}>{operator.filters}", format_shape(operator.kernel)]
        steps = {"stride": operator.stride, "dilation": operator.dilation, "groups": (operator.groups,)}
        words += [f"{name} {format_shape(values)}" for name, values in steps.items() if max(values) > 1]
        return " ".join([*words, "on", format_shape(operator.volume)])


def read_layers(path: Path, names: Sequence[str] = ()) -> list[Layer]:
    """The file's layers with these names or in these groups; all of them if there are no names."""
    groups = read_toml(path, "file of layers")
    layers = []
    for group, entries in groups.items():
        if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
            raise VoxcError(f"in {path}, '{group}' is not a [group] of layers; follow {REFERENCE_LAYERS}")
        for name, entry in entries.items():
            try:
                layers.append(Layer(name, group, operator_of(entry)))
            except ValueError as error:
                raise VoxcError(f"in {path}, the layer '{name}' is wrong: {error}") from error
    if not layers:
        raise VoxcError(f"{path} has no layers to time; follow {REFERENCE_LAYERS}")
    return chosen_layers(layers, names, str(path))


def chosen_layers(layers: Sequence[Layer], names: Sequence[str], source: str) -> list[Layer]:
    known = [*dict.fromkeys(layer.group for layer in layers), *(layer.name for layer in layers)]
    if unknown := [name for name in names if name not in known]:
        raise VoxcError(f"{source} has no layer or group '{unknown[0]}'; choose from {', '.join(known)}")
    return [layer for layer in layers if not names or layer.name in names or layer.group in names]


def operator_of(entry: dict[str, Any]) -> Convolution:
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
