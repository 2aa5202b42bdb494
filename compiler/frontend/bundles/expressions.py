"""Works out a configuration's `$` expressions from their syntax. Python never evaluates one."""

import ast
import operator
import posixpath
from collections.abc import Callable
from typing import Any

_LONGEST = 4096  # of a list or a text that an expression makes

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.USub: operator.neg, ast.Not: operator.not_},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (len, int, float, bool, list, min, max, round)},
    "tuple": list,
    "range": lambda *ends: list(range(*ends)[: _LONGEST + 1]),
    "os.path.join": posixpath.join,
}
_DTYPES = {f"{module}.{name}" for module in ("torch", "numpy", "np") for name in ("float", "float32", "float64")}


class NotData(Exception):
    """Its argument is the part of an expression that would have to be run."""


def worked_out(node: ast.expr, referred: Callable[[str], Any]) -> Any:
    """`referred` gives the value of a name, or raises `NotData`. Wrong operands raise Python's own errors."""

    def of(part: ast.expr | None) -> Any:
        value = None if part is None else _value(part, of, referred)
        if isinstance(value, list | str) and len(value) > _LONGEST or isinstance(value, int) and abs(value) > 1 << 64:
            raise ValueError("its value is too large")
        return value

    return of(node)


def _value(node: ast.expr, of: Callable[[ast.expr | None], Any], referred: Callable[[str], Any]) -> Any:
    match node:
        case ast.Constant(None | bool() | int() | float() | str() as value):
            return value
        case ast.Name(name):
            return referred(name)
        case ast.List(elements) | ast.Tuple(elements):
            return list(map(of, elements))
        case ast.IfExp(test, body, otherwise):
            return of(body if of(test) else otherwise)
        case ast.BoolOp(operation, [*firsts, last]):
            for value in map(of, firsts):
                if bool(value) == isinstance(operation, ast.Or):
                    return value
            return of(last)
        case ast.UnaryOp(operation, operand) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](of(operand))
        case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]) if (
            type(operation) in _OPERATORS
        ):
            operands = of(left), of(right)
            repeats = isinstance(operation, ast.Mult) and any(isinstance(each, list | str) for each in operands)
            if repeats and any(isinstance(each, int) and each > _LONGEST for each in operands):
                raise ValueError("its value is too large")
            return _OPERATORS[type(operation)](*operands)
        case ast.Subscript(whole, ast.Slice(start, stop, step)):
            return of(whole)[of(start) : of(stop) : of(step)]
        case ast.Subscript(whole, index):
            return of(whole)[of(index)]
        case ast.JoinedStr(parts):
            return "".join(map(of, parts))
        case ast.FormattedValue(inner, -1, None) if isinstance(plain := of(inner), str | int | float):
            return str(plain)
        case ast.Attribute(_, name) if ast.unparse(node) in _DTYPES:
            return name
        case ast.Call(ast.Attribute(ast.Name() as network, "to"), [ast.Name(device)], []) if device.startswith("@"):
            return of(network)  # the device is voxc's to choose
        case ast.Call(function, arguments, []) if ast.unparse(function) in _FUNCTIONS:
            return _FUNCTIONS[ast.unparse(function)](*map(of, arguments))
    raise NotData(ast.unparse(node.func if isinstance(node, ast.Call) else node))
