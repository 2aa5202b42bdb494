"""Shapes, as people type and read them."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import typer

from voxc_runtime._toolchain import format_shape

from ..frontend.nnunet.folder import is_folder
from ..frontend.nnunet.network import INPUT


def parse_input_shapes(texts: Sequence[str], input_names: Callable[[], Sequence[str]]) -> dict[str, tuple[int, ...]]:
    """Each text is NAME=SHAPE, or a shape alone if there is one input. Only then is `input_names` called."""
    shapes = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        shape = _parse_shape(sizes)
        if not (name := name.strip()):
            names = input_names()
            if len(names) != 1:
                raise _misuse(f"say which input '{text}' is for, as NAME={format_shape(shape)}; there are {names}")
            name = names[0]
        if name in shapes:
            raise _misuse(f"the input '{name}' is given more than one shape")
        shapes[name] = shape
    return shapes


def input_names(model: Path) -> list[str]:
    if is_folder(model):
        return [INPUT]
    from ..frontend.onnx.file import read_model

    graph = read_model(model).graph
    weights = {tensor.name for tensor in graph.initializer}
    return [value.name for value in graph.input if value.name not in weights]


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[xX×*,]\s*|\s+", text.strip("()[] \t").removesuffix(","))
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise _misuse(f"'{text}' is not a shape; write positive whole numbers, as in NAME=1x1x96x96x96")
    return tuple(map(int, sizes))


def _misuse(message: str) -> typer.BadParameter:
    return typer.BadParameter(message, param_hint="--input-shape")
