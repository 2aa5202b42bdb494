"""Runs TorchScript for `torch.export`, which takes none itself but sees the operators that are called.

PyTorch's interpreter turns each size into an int, and then fails on a trace's arithmetic on sizes, which is written
with tensors. So the graph is interpreted here. Only one with a node that is not known here is left to PyTorch's.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from voxc_runtime import ArgumentError, VoxcError

from . import private

_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)


class _Number(NamedTuple):
    """A tensor of one element whose value is known, or is a formula of open sizes."""

    value: Any
    dtype: torch.dtype


def _appended(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _with_item(items: Any, key: Any, item: Any) -> Any:
    items[key] = item
    return items


def _raise(message: str, kind: str | None = None) -> None:
    raise VoxcError(f"the TorchScript module raises an error: {message}; check the shapes of its inputs")


# These take any values, and the tensors among them as they are.
_STRUCTURE: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2])),
    "prim::TupleIndex": operator.getitem,
    "prim::unchecked_cast": lambda value: value,
    "prim::Uninitialized": lambda: None,
    "prim::RaiseException": _raise,
    "prim::NumToTensor": lambda n: _Number(n, torch.float64 if isinstance(n, float) else torch.int64),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::append": _appended,
    "aten::_set_item": _with_item,
    "aten::extend": list.extend,
    "aten::insert": list.insert,
    "aten::reverse": list.reverse,
    "aten::format": lambda text, *_: text,  # only messages use it, and printing a size would fix that size
    "aten::warn": lambda *_: None,
}
# These take the place of an operator whose first argument is a tensor, and keep its sizes open.
_OF_TENSORS: dict[str, Callable[..., Any]] = {
    "size": lambda x, axis=None: list(x.shape) if axis is None else x.shape[axis],
    "numel": Tensor.numel,
    "_convolution": lambda *arguments: torch.ops.aten.convolution(*arguments[:9]),  # the rest chooses cuDNN's kernel
}
# The same for numbers and lists, where no argument is a tensor.
_OF_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "add_": operator.iadd,
    "remainder": operator.mod,
    "len": len,
    "list": list,
    "slice": lambda items, *ends: items[slice(*ends)],
    "__getitem__": operator.getitem,
}
# The same for a trace's tensors that hold integers, some of which are open.
_OF_OPEN_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha: a + alpha * b,
    "sub": lambda a, b, alpha: a - alpha * b,
    "rsub": lambda a, b, alpha: b - alpha * a,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "Int": lambda n: n,
    "ScalarImplicit": lambda n: n,
}
_OWN_KINDS = {
    *_STRUCTURE,
    *(f"prim::{name}" for name in ["Constant", "GetAttr", "If", "Loop", "ListUnpack", "TupleUnpack"]),
}


class Script(nn.Module):
    """It takes its arguments in order. `names`, if there are any, say which of the script's parameters those are."""

    def __init__(self, script: Any, names: Sequence[str]) -> None:
        super().__init__()
        self._forward, self._names = _forward_of(script), names
        before, after = private.forward_hooks(script)
        for hook in before:
            self.register_forward_pre_hook(lambda _, *given, hook=hook: hook(script, *given))
        for hook in after:
            self.register_forward_hook(lambda _, *given, hook=hook: hook(script, *given))

    def forward(self, *arguments: Any) -> Any:
        arguments, keywords = arguments[len(self._names) :], dict(zip(self._names, arguments))
        graph, parameters = self._forward.inlined_graph, self._forward.schema.arguments[1:]
        rest = parameters[len(arguments) :]
        if len(arguments) > len(parameters) or not all(p.name in keywords or p.has_default_value() for p in rest):
            names = ", ".join(repr(each.name) for each in parameters)
            raise ArgumentError(f"the TorchScript module has the inputs {names}; give a shape for each of those")
        if not all(map(_is_known, _all_nodes(graph))):
            with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
                return self._forward(*arguments, **keywords)
        given = [*arguments, *(keywords.get(each.name, each.default_value) for each in rest)]
        return _with_tensors(_Run().block(graph, [self._forward.owner, *given])[0])


def parameter_names(script: Any) -> list[str]:
    return [each.name for each in _forward_of(script).schema.arguments[1:]]


def required_names(script: Any) -> list[str]:
    return [each.name for each in _forward_of(script).schema.arguments[1:] if not each.has_default_value()]


def _forward_of(script: Any) -> Any:
    if (forward := private.scripted_forward(script)) is None:
        raise ArgumentError("the TorchScript module has no forward method; script or trace one that has")
    return forward


def _all_nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _all_nodes(inner)


def _is_known(node: Any) -> bool:
    """An operator gets copies of its lists and dicts, so it must change none."""
    if node.kind() in _OWN_KINDS or node.kind().removeprefix("aten::") in _OF_NUMBERS:
        return True
    if (function := _operator(node.schema())) is None:
        return False
    written = [each for each in private.schema(function).arguments if each.alias_info and each.alias_info.is_write]
    return all(isinstance(each.type, torch.TensorType) for each in written)


@functools.cache
def _operator(schema: str) -> Any:
    """None for a node that has no schema, or whose operator Python cannot call."""
    space, _, name = schema.partition("(")[0].partition("::")
    name, _, overload = name.partition(".")
    packet = getattr(getattr(torch.ops, space), name, None) if name else None
    function = getattr(packet, overload or "default", None)
    return function if isinstance(function, private.OpOverload) and "..." not in schema else None


class _Run:
    def __init__(self) -> None:
        self._values: dict[int, Any] = {}
        self._attributes: dict[tuple[Any, str], Any] = {}  # each is read once, since reading a list copies it

    def block(self, block: Any, arguments: Sequence[Any]) -> list[Any]:
        """Runs a graph, a branch or the body of a loop."""
        self._values.update(zip((each.unique() for each in block.inputs()), arguments, strict=True))
        for node in block.nodes():
            results = self._node(node, [self._values[each.unique()] for each in node.inputs()])
            self._values.update(zip((each.unique() for each in node.outputs()), results))
        return [self._values[each.unique()] for each in block.outputs()]

    def _node(self, node: Any, arguments: list[Any]) -> Sequence[Any]:
        match kind := node.kind():
            case "prim::Constant":
                return [_constant(node.output())]
            case "prim::GetAttr":
                if (key := (arguments[0], node.s("name"))) not in self._attributes:
                    self._attributes[key] = arguments[0].getattr(node.s("name"))
                return [self._attributes[key]]
            case "prim::If":
                return self.block(list(node.blocks())[not arguments[0]], [])
            case "prim::Loop":
                most, goes_on, *carried = arguments
                count = 0
                while goes_on and count < most:
                    goes_on, *carried = self.block(next(node.blocks()), [count, *carried])
                    count += 1
                return carried
            case "prim::ListUnpack" | "prim::TupleUnpack":
                if len(arguments[0]) != node.outputsSize():
                    _raise(f"it unpacks {len(arguments[0])} values into {node.outputsSize()}")
                return list(arguments[0])
        if kind in _STRUCTURE:
            return [_STRUCTURE[kind](*arguments)]
        self._check_keeps_buffers(function := _operator(node.schema()), arguments)
        result = _called(function, arguments)
        return [result] if node.outputsSize() < 2 else result

    def _check_keeps_buffers(self, function: Any, arguments: list[Any]) -> None:
        """Running such an operator would change the caller's module."""
        if function is torch.ops.aten.batch_norm.default and arguments[5]:  # it trains
            written = arguments[3]
        else:
            written = arguments[0] if private.schema(function).is_mutable else None
        if isinstance(written, Tensor) and any(written is each for each in self._attributes.values()):
            raise VoxcError(
                "the TorchScript module changes its own buffers, as one does that was traced in training mode; "
                "call model.eval(), and trace it again"
            )


def _constant(output: Any) -> Any:
    """A trace has the device that it was made on among its constants."""
    with private.untraced():
        if isinstance(value := output.toIValue(), Tensor) and not value.dim():
            return _Number(value.item(), value.dtype)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _called(function: Any, arguments: list[Any]) -> Any:
    name = private.schema(function).name.partition("::")[2]
    if not any(isinstance(each, Tensor | _Number) for each in arguments) and name in _OF_NUMBERS:
        return _OF_NUMBERS[name](*arguments)
    has_numbers = any(isinstance(each, _Number) for each in arguments)
    is_on_numbers = has_numbers and not any(isinstance(each, Tensor | list) for each in arguments)
    if is_on_numbers and (result := _on_numbers(function, name, arguments)) is not None:
        return result
    arguments = _with_tensors(arguments)
    if name in _OF_TENSORS and isinstance(arguments[0], Tensor):
        return _OF_TENSORS[name](*arguments)
    return _by_schema(function, arguments)


def _on_numbers(function: Any, name: str, arguments: list[Any]) -> Any:
    """None leaves the operator to the compiled model."""
    values = [each.value if isinstance(each, _Number) else each for each in arguments]
    if any(isinstance(each, torch.SymInt) for each in values):
        formula = _OF_OPEN_NUMBERS.get(name.removesuffix("_"))  # a trace reads on from the result of one in place
        if formula is None or not all(isinstance(each, int | torch.SymInt) for each in values):
            return None
        is_tensor = isinstance(private.schema(function).returns[0].type, torch.TensorType)
        return _Number(formula(*values), torch.int64) if is_tensor else formula(*values)
    if torch.Tag.nondeterministic_seeded in function.tags:
        return None
    with private.untraced():
        if not isinstance(result := _by_schema(function, _with_tensors(arguments)), Tensor):
            return result if isinstance(result, int | float) else None
        return None if result.dim() else _Number(result.item(), result.dtype)


def _by_schema(function: Any, arguments: list[Any]) -> Any:
    """A node has all its arguments in order, where Python must give some by name."""
    pairs = list(zip(private.schema(function).arguments, arguments, strict=True))
    keywords = {each.name: value for each, value in pairs if each.kwarg_only and value is not None}
    if "memory_format" in keywords:
        keywords["memory_format"] = _MEMORY_FORMATS[keywords["memory_format"]]
    needed = {each.name: None for each, _ in pairs if each.kwarg_only and not each.has_default_value()}
    return function(*(value for each, value in pairs if not each.kwarg_only), **needed | keywords)


def _with_tensors(tree: Any) -> Any:
    def tensor(leaf: Any) -> Any:
        return torch.full((), leaf.value, dtype=leaf.dtype, device="cpu") if isinstance(leaf, _Number) else leaf

    return private.pytree.tree_map(tensor, tree, is_leaf=lambda each: isinstance(each, _Number))
