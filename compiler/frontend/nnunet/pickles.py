"""Reads a pickle as data. Nothing that it names is imported or run."""

import io
import pickle
import pickletools
from collections.abc import Callable
from typing import Any

# What the unpickler and a record of the wrong form raise, between them, on bytes that have been altered.
BAD_PICKLE = (
    *(pickle.PickleError, EOFError, ArithmeticError, AttributeError, LookupError),
    *(RuntimeError, TypeError, ValueError, Warning),
)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, stand_in: Callable[[str], Any], stored: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._stand_in, self._stored = stand_in, stored

    def find_class(self, module: str, name: str) -> Any:
        return self._stand_in(f"{module}.{name}")

    def persistent_load(self, identity: Any) -> Any:
        return self._stored(identity)


def read_pickle(
    data: bytes, stand_in: Callable[[str], Any], stored: Callable[[Any], Any] = lambda identity: identity
) -> Any:
    """`stand_in` gives an object for each name in the pickle, such as "numpy.dtype", or else raises.

    `stored` gives one for each thing that lies outside the pickle, such as a tensor's storage.
    """
    for opcode, argument, _ in pickletools.genops(data):
        # The unpickler would allocate its table up to any index that it is given.
        if opcode.name.endswith("PUT") and argument is not None and argument > len(data):
            raise ValueError("an index in its pickle is out of range")
    return _Unpickler(data, stand_in, stored).load()
