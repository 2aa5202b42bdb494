"""Each operator's one definition, which serves eager calls, `compile_op`, operator files and `output_shape`."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from voxc_runtime import ArgumentError

from .arrays import ArraySpec, as_array, describe, describe_tensor, dtype_name
from .builder import Argument, Builder
from .settings import shape_of

# A parameter's name says whether it is an array. `arrays` is a list of them.
ARRAYS = frozenset(
    ("input", "weight", "bias", "grad_output", "indices", "columns", "running_mean", "running_var", "out", "arrays")
)
_MAY_BE_NONE = frozenset(("running_mean", "running_var"))  # though they have no default, as in PyTorch
_FOR_THE_COMPILER = frozenset(("algorithm", "_channels_last", "_gpu", "_precision", "_result_dtype"))


class Operator:
    def __init__(self, name: str, rank: int, definition: Callable[..., None]) -> None:
        self.name, self.rank, self._definition = name, rank, definition
        _, *parameters = inspect.signature(definition).parameters.values()
        self.signature = inspect.Signature(parameters)
        self.positional = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]

    def apply(self, args: Sequence[Any], kwargs: Mapping[str, Any], dtype: str = "float32") -> Builder:
        """Checks the arguments and builds. An array may be given as an `ArraySpec`, or as a shape that has `dtype`."""
        settings = {name: value for name, value in kwargs.items() if name not in _FOR_THE_COMPILER}
        bound = self._bind(args, settings)
        arguments: list[Argument] = []

        def argument(name: str, value: Any) -> Argument:
            arguments.append(Argument(name, *self._spec(name, value, dtype)))
            return arguments[-1]

        for name, value in bound.items():
            if name == "arrays":
                if not isinstance(value, list | tuple) or not value:
                    raise ArgumentError(f"{self.name}: arrays must be a list with at least one array")
                bound[name] = [argument(f"arrays[{number}]", each) for number, each in enumerate(value)]
            elif isinstance(value, ArraySpec) or (name in ARRAYS and value is not None):
                bound[name] = argument(name, value)
            elif name in ARRAYS - _MAY_BE_NONE and self.signature.parameters[name].default is not None:
                raise ArgumentError(f"{self.name}: {name} is None; give an array")
        build = Builder(self.name, self.rank, arguments)
        build.wants_channels_last = bool(kwargs.get("_channels_last"))
        build.result_dtype = kwargs.get("_result_dtype")
        self._definition(build, **bound)
        return build

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = [name for name in self.signature.parameters if not name.startswith("_")]
        usage = f"its arguments are {', '.join(names)}"
        for name in kwargs:
            if name not in self.signature.parameters:
                raise ArgumentError(f"{self.name} has no argument {name!r}{suggestion(name, names)}; {usage}")
        try:
            return dict(self.signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise ArgumentError(f"{self.name}: {error}; {usage}") from None

    def _spec(self, name: str, value: Any, dtype: str) -> ArraySpec:
        if isinstance(value, ArraySpec):
            return value._replace(shape=tuple(value.shape))
        if getattr(value, "is_cuda", False):
            return describe_tensor(value, self.rank)
        if hasattr(value, "shape") or hasattr(value, "__dlpack__"):
            array = as_array(value, f"{self.name}: {name}")
            return describe(array.shape, array.strides, array.dtype, self.rank)
        shape = shape_of(Builder(self.name, self.rank, ()), name, value)
        return ArraySpec(shape, "int64" if name == "indices" else dtype_name(dtype))


OPERATORS: dict[str, Operator] = {}


def suggestion(word: str, known: Sequence[str]) -> str:
    similar = difflib.get_close_matches(word.strip().lower(), known, n=1)
    return f" (did you mean {similar[0]!r}?)" if similar else ""


def find_operator(name: Any) -> Operator:
    if isinstance(name, str) and name in OPERATORS:
        return OPERATORS[name]
    hint = suggestion(str(getattr(name, "__name__", name)), list(OPERATORS))
    raise ArgumentError(f"there is no operator {name!r}{hint}; give the name of one of {', '.join(OPERATORS)}")
