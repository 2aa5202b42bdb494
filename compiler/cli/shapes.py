"""Shapes, as people type and read them."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import typer

from voxc_runtime import ArgumentError, Module
from voxc_runtime._toolchain import format_shape

from ..frontend.nnunet.network import INPUT
from ..frontend.pytorch.file import is_torchscript, read_torchscript
from ..frontend.sizes.shapes import NAME
from ..tasks import is_trained

Shapes = dict[str, tuple[Any, ...]]


def model_shapes(model: Path, given: Sequence[str] | None, typical: Sequence[str] | None) -> tuple[Shapes, Shapes]:
    """What --input-shape and --typical-shape say."""
    return (
        parse_input_shapes(given or (), lambda: input_names(model), with_names=True),
        parse_input_shapes(typical or (), lambda: input_names(model), option="--typical-shape"),
    )


def at_shapes(module: Module, texts: Sequence[str] | None) -> Module:
    """Fixed for the shapes of --input-shape. An open size that they do not give is the typical one."""
    specs = {spec.name: spec.shape for spec in module.inputs}
    given = parse_input_shapes(texts or (), lambda: list(specs))
    sizes = dict(module._manifest["sizes"]["typical"]) if module._is_open else {}
    for name, shape in given.items():
        if name not in specs:
            raise ArgumentError(f"the module has no input named {name!r}; its inputs are {list(specs)}")
        if not module._is_open and shape != specs[name]:
            raise ArgumentError(
                f"the module was compiled for {name}={format_shape(specs[name])} alone; leave --input-shape out, "
                "or compile the model with names for the sizes that vary"
            )
        sizes |= {own: size for own, size in zip(specs[name], shape) if isinstance(own, str)}
    return module._at([given.get(name) or [sizes.get(size, size) for size in shape] for name, shape in specs.items()])


def parse_input_shapes(
    texts: Sequence[str],
    input_names: Callable[[], Sequence[str]],
    with_names: bool = False,
    option: str = "--input-shape",
) -> Shapes:
    """Each text is NAME=SHAPE, or a shape alone if there is one input. Only then is `input_names` called."""

    def misuse(message: str) -> typer.BadParameter:
        return typer.BadParameter(message, param_hint=option)

    shapes = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        if not (shape := _numbers(sizes) or (with_names and _numbers_and_names(sizes))):
            names_too = ", or with names for open sizes, NAME=N,1,D,H,W" * with_names
            raise misuse(f"'{sizes}' is not a shape; write positive whole numbers, as in NAME=1x1x96x96x96{names_too}")
        if not (name := name.strip()):
            names = input_names()
            if len(names) != 1:
                raise misuse(f"say which input '{text}' is for, as NAME={format_shape(shape)}; there are {names}")
            name = names[0]
        if name in shapes:
            raise misuse(f"the input '{name}' is given more than one shape")
        shapes[name] = shape
    return shapes


def input_names(model: Path) -> list[str]:
    if is_trained(model):
        return [INPUT]
    if is_torchscript(model):
        script = read_torchscript(model)
        from ..frontend.pytorch.script import required_names

        return required_names(script)
    from ..frontend.onnx.file import read_model

    graph = read_model(model).graph
    weights = {tensor.name for tensor in graph.initializer}
    return [value.name for value in graph.input if value.name not in weights]


def _split(text: str, separators: str) -> list[str]:
    return re.split(rf"\s*[{separators}]\s*|\s+", text.strip("()[] \t").removesuffix(","))


def _is_size(word: str) -> bool:
    return word.isdecimal() and int(word) > 0


def _numbers(text: str) -> tuple[int | str, ...]:
    words = _split(text, "xX×*,")
    return tuple(map(int, words)) if all(map(_is_size, words)) else ()


def _numbers_and_names(text: str) -> tuple[int | str, ...]:
    """Between commas, a name may have an x in it."""
    words = _split(text, "," if "," in text else "x×*")
    if not all(_is_size(word) or NAME.fullmatch(word) for word in words):
        return ()
    return tuple(int(word) if word.isdecimal() else word for word in words)
