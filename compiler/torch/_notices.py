"""Tells the user, once for each model and reason, that PyTorch does a convolution in voxc's place."""

import warnings
import weakref
from collections.abc import Iterable

import torch
from torch import nn

_said: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
_said_elsewhere: set[str] = set()  # of copied models, and of those that torch.compile traces


def as_one_model(layers: Iterable[nn.Module]) -> None:
    said: set[str] = set()
    for layer in layers:
        _said.setdefault(layer, said)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def left_to_pytorch(layer: nn.Module | None, reason: str) -> None:
    """Under torch.compile it runs as the graph is traced, where a warning would break the graph."""
    said = _said_elsewhere if layer is None else _said.get(layer, _said_elsewhere)
    if reason not in said:
        said.add(reason)
        warnings.warn(f"a convolution runs in PyTorch, not on voxc, since {reason}", stacklevel=2)
