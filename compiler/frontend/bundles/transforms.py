"""Lists the transforms of a chain that act on one key, such as the image."""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any

from voxc_runtime import ArgumentError, VoxcError

from .config import Component

# These change no value.
_NEUTRAL = ("EnsureType", "ToTensor", "ToNumpy", "ToDevice", "CastToType", "Identity", "DataStats", "ToMetaTensor")
_FLOATS = (None, "float", "float32", "float64", "torch.float", "torch.float32")


class Transform:
    """`kind` is its class, without the ending of those that act on a dictionary."""

    def __init__(self, component: Component, key: str) -> None:
        self.component, self.kind = component, re.sub("(?<!Foregroun)(d|D|Dict)$", "", component.name)
        keys = component.get("keys", key)
        self._keys = keys if isinstance(keys, list) else [keys]
        self._key, self.acts = key, key in self._keys
        self.get, self.unsupported = component.get, component.unsupported

    def for_key(self, name: str, default: Any) -> Any:
        """An argument that may be a list, with a value for each key."""
        value = self.get(name, default)
        is_for_each = isinstance(value, list) and len(value) == len(self._keys)
        return value[self._keys.index(self._key)] if is_for_each else value

    def takes(self, *known: str, **defaults: Any) -> None:
        if "dtype" in self.component.arguments and self.for_key("dtype", None) not in _FLOATS:
            raise self.unsupported("with a dtype that is not float32")
        for name in defaults.keys() & self.component.arguments:
            known += (name,) * (self.for_key(name, None) == defaults[name])
        self.component.takes("keys", "allow_missing_keys", "dtype", *known)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Says where a setting is that a recipe does not take."""
        try:
            yield
        except (ArgumentError, TypeError, ZeroDivisionError) as error:
            raise self.component.error(f"cannot be used: {error}") from None


def transforms_of(chain: Any, key: str, known: Collection[str], depth: int = 0) -> Iterator[Transform]:
    """An unknown transform is refused whatever its keys, since it may write to another."""
    if isinstance(chain, Component) and depth > 16:
        raise chain.error("holds itself; mend it")
    if isinstance(chain, list):
        for each in chain:
            yield from transforms_of(each, key, known, depth)
    elif isinstance(chain, Component) and chain.name == "Compose":
        chain.takes("transforms", "log_stats", "map_items", lazy=False)
        yield from transforms_of(chain.get("transforms", None), key, known, depth + 1)
    elif isinstance(chain, Component):
        transform = Transform(chain, key)
        if transform.kind not in (*known, *_NEUTRAL):
            raise chain.unsupported()
        if transform.acts and transform.kind in known:
            yield transform
        elif transform.acts and key == "image":
            transform.takes(*chain.arguments)
    elif chain is not None:
        raise VoxcError(f"the bundle's transforms of {key} hold {str(chain)[:60]!r}, which has no _target_; mend them")
