"""Checks one setting of a recipe, and names it in the error."""

import numbers
from collections.abc import Collection
from typing import Any

from .._errors import ArgumentError

_LARGEST = 3e38  # float32's, in which voxels are prepared


def items(name: str, value: object, lengths: Collection[int] | None = None) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple) or (lengths is not None and len(value) not in lengths):
        count = f" of {' or '.join(map(str, lengths))}" if lengths else ""
        raise ArgumentError(f"{name} must be a list{count}, not {shown(value)}")
    return tuple(value)


def real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not abs(value) < _LARGEST:  # type: ignore[operator]
        raise ArgumentError(f"{name} must be a finite number, not {shown(value)}")
    return float(value)


def reals(name: str, value: object, lengths: Collection[int]) -> tuple[float, ...]:
    return tuple(real(f"each of {name}", item) for item in items(name, value, lengths))


def whole(name: str, value: object, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not lowest <= int(value) <= highest:
        raise ArgumentError(f"{name} must be a whole number from {lowest} to {highest}, not {shown(value)}")
    return int(value)


def wholes(name: str, value: object, lowest: int, highest: int) -> tuple[int, ...]:
    return tuple(whole(f"each of {name}", item, lowest, highest) for item in items(name, value))


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}, not {shown(value)}")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name} must be true or false, not {shown(value)}")
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ArgumentError(f"{name} must be text, not {shown(value)}")
    return value


def shown(value: object) -> str:
    written = repr(value)
    return written if len(written) <= 60 else f"{written[:57]}..."


def settle(record: object, **values: object) -> None:
    """Gives a frozen record its checked values."""
    for name, value in values.items():
        object.__setattr__(record, name, value)
