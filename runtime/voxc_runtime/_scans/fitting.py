"""Chooses the window of modules whose sizes are open."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from .._arrays import Port, format_shape
from .._errors import ArgumentError
from .._module import Module
from .channels_last import ChannelsFirst, with_channels_first, with_channels_last

Window = tuple[int, ...] | Literal["whole"]

_MOST_TRIES = 1024  # no network's stride is larger


def checked_window(asked: object) -> Window:
    text = asked if isinstance(asked, str) else " ".join(map(str, np.ravel(np.array(asked, object))))
    if text.strip().lower() == "whole":
        return "whole"
    sizes = re.findall(r"[^\s,()\[\]xX×*]+", text)
    if not all(size.isdecimal() and len(size) < 9 for size in sizes) or len(sizes) not in (2, 3):
        raise ArgumentError(f"window must be its sizes, as in 96x96x96, or 'whole', not {asked!r}")
    return tuple(map(int, sizes))


def has_open_window(module: Module) -> bool:
    return any(isinstance(size, str) for size in module._inputs[0].open_shape[2:])


def at_window(modules: Sequence[Module], window: Window | None, volume: Sequence[int] | None) -> list[Module]:
    """Each fixed for one window: by default the least that holds the volume, or else the typical one.

    An axis that is fixed keeps its size, and an open batch is 1.
    """
    if not isinstance(window, tuple):
        if window == "whole" and not all(map(has_open_window, modules)):
            raise ArgumentError(
                "only a module with open sizes takes a volume whole; leave the window out, or compile the model with "
                "names, as in --input-shape N,1,D,H,W"
            )
        window = _holding(modules, volume)
    sized = [module._at([_input_shape(module, window)]) for module in modules]
    own = sized[0]._inputs[0].shape[2:]
    if any(map(has_open_window, modules)) and (larger := _holding(modules, own)) != own:
        raise ArgumentError(
            f"for a window of {format_shape(own)} the network gives scores of another size; use {format_shape(larger)}"
        )
    return sized


def scores_port(module: Module, slices: bool) -> Port:
    """A model trained with deep supervision has further outputs, which are smaller."""
    inputs = module._inputs
    if len(inputs) != 1 or len(inputs[0].shape) not in (5, 5 - slices) or 0 in inputs[0].shape:
        raise ArgumentError(f"sliding windows need a module with one input of shape (N, C, D, H, W), not {module!r}")
    batch, _, *window = inputs[0].shape
    fitting = [
        port
        for port in module._outputs
        if (*port.shape[:1], *port.shape[2:]) == (batch, *window) and port.shape[1] and port.dtype.kind not in "biu"
    ]
    if len(fitting) != 1:
        raise ArgumentError(
            f"sliding windows need one output of floating-point scores as large as the window, and {module!r} has "
            f"{len(fitting)}; export the model with only its scores as the output, before any argmax"
        )
    return fitting[0]


def _input_shape(module: Module, window: Sequence[int]) -> tuple[int, ...]:
    batch, channels, *own = module._inputs[0].open_shape
    asked, padded = [1, *window][-3:], [1, *own][-3:]
    if any(size != wanted and not isinstance(wanted, str) for size, wanted in zip(asked, padded)):
        raise ArgumentError(
            f"the module was compiled for a window of {format_shape(own)}, not {format_shape(window)}; "
            "compile the model for that shape, or leave the window out"
        )
    return (1 if isinstance(batch, str) else batch, channels, *asked[-len(own) :])


def _holding(modules: Sequence[Module], volume: Sequence[int] | None) -> tuple[int, ...]:
    ports = [module._inputs[0] for module in modules]
    wanted = (volume or ports[0].shape)[2 - len(ports[0].shape) :]
    axes = zip(wanted, *(port.open_shape[2:] for port in ports))
    window = tuple(next((size for size in own if not isinstance(size, str)), length) for length, *own in axes)
    for _ in range(_MOST_TRIES):
        start = window
        for module in filter(has_open_window, modules):
            window = _enlarged(module, window)
        if window == start:
            break
    return window


def _enlarged(module: Module, window: Sequence[int]) -> tuple[int, ...]:
    """A network without skip connections may take a size and yet give scores of another."""
    probe, own = module._load().probe(), module._inputs[0].open_shape[2:]
    there, back = (with_channels_last, with_channels_first) if isinstance(module, ChannelsFirst) else (tuple, tuple)
    shapes = probe.rounded_up((there(_input_shape(module, window)),))
    scores = probe.describe(shapes)["outputs"][module._outputs.index(scores_port(module, slices=True))]
    axes = zip(back(shapes[0])[2:], back(scores["shape"])[2:], own)
    return tuple(size + (size != result and isinstance(name, str)) for size, result, name in axes)
