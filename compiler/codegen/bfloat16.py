"""Rounding to bfloat16 and its dot products: a processor's instructions, or plain arithmetic that does the same.

TVM has no LLVM type for bfloat16, so each instruction is wrapped in a function on integers, which LLVM inlines.
"""

import re
from typing import Any

import tvm
import tvm_ffi
from tvm import sym, tirx

from ..te_ops.functions import dtype_of, rounded_to_bfloat16
from ..te_ops.stages import DOT, PAIR, ROUNDED, UNZIPPED, ZIPPED, Expr, index
from .bfmmla import with_blocks
from .formulas import find, is_marked

# By a target's `bfloat16_dot`: LLVM's name for the extension, the lanes of a register, and the dot product.
_INSTRUCTIONS = {
    "vdpbf16ps": ("+avx512bf16", 16, "llvm.x86.avx512bf16.dpbf16ps.512"),
    "bfmmla": ("+bf16", 4, "llvm.aarch64.neon.bfdot.v4f32.v8bf16"),
}
_ROUND_TWO = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
_BLOCK = "llvm.aarch64.neon.bfmmla"
_WRAPPER = re.compile(r"voxc_(dot|block|round)_(\d+)")


def llvm_features(instruction: str | None) -> list[str]:
    return [_INSTRUCTIONS[instruction][0]] if instruction in _INSTRUCTIONS else []


def with_plain_rounding(function: Any) -> Any:
    """For a device with no instruction for it. It goes before the loops become vectors."""

    def spelt_out(call: Expr) -> Expr:
        return rounded_to_bfloat16(call.args[0]) if is_marked(call, ROUNDED) else call

    return tvm_ffi.structural_map(function, (tvm.ir.Call, spelt_out))


def with_instructions(function: Any, instruction: str | None) -> Any:
    """It goes after unrolling. Without an instruction that it knows, a dot product is two multiply-adds."""
    function, analyzer = with_blocks(function) if instruction == "bfmmla" else function, sym.Analyzer()

    def add_dot(total: Expr, dot: Expr) -> Expr:
        if instruction in _INSTRUCTIONS:
            return tirx.call_pure_extern(dtype_of(dot), f"voxc_dot_{_lanes(dot)}", total, *dot.args)
        (low_a, high_a), (low_b, high_b) = map(_halves, dot.args)
        return low_a * low_b + (high_a * high_b + total)

    def added(add: Expr) -> Expr:
        if is_marked(add.b, DOT):
            return add_dot(add.a, add.b)
        return add_dot(add.b, add.a) if is_marked(add.a, DOT) else add

    def called(call: Expr) -> Expr:
        if is_marked(call, ROUNDED):
            return tirx.call_pure_extern(dtype_of(call), f"voxc_round_{_lanes(call)}", *call.args)
        if is_marked(call, DOT):
            return add_dot(_filled(-0.0, "float32", call), call)
        if is_marked(call, ZIPPED) or is_marked(call, UNZIPPED):
            return _shuffled(call)
        return _paired(call, analyzer) if is_marked(call, PAIR) else call

    return tvm_ffi.structural_map(tvm_ffi.structural_map(function, (tirx.Add, added)), (tvm.ir.Call, called))


def with_wrappers(body: Any, instruction: str | None) -> Any:
    """With the definitions of those that it calls."""
    if instruction not in _INSTRUCTIONS:
        return body
    names = (getattr(call.args[0], "value", None) for call in find(body, tvm.ir.Call) if call.args)
    found = {match.groups() for name in names if isinstance(name, str) and (match := _WRAPPER.fullmatch(name))}
    text = "".join(_wrapper(kind, int(lanes), instruction) for kind, lanes in sorted(found))
    return tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(text), body) if text else body


def _wrapper(kind: str, lanes: int, instruction: str) -> str:
    """Its arguments are widened to whole registers, since LLVM would call a library for some other widths."""
    _, register, intrinsic = _INSTRUCTIONS[instruction]
    intrinsic = _BLOCK if kind == "block" else intrinsic
    whole = -(-lanes // register) * register

    def vector(element: str, count: int = whole) -> str:
        return f"<{count} x {element}>"

    def resized(name: str, element: str, before: int, after: int, first: int = 0) -> str:
        mask = ", ".join(f"i32 {lane if lane < before else 'poison'}" for lane in range(first, first + after))
        given = vector(element, before)
        return f"shufflevector {given} %{name}, {given} poison, {vector('i32', after)} <{mask}>"

    def given(element: str) -> str:
        return vector(element, lanes) if lanes > 1 else element

    if kind == "round" and instruction == "vdpbf16ps" and whole == 2 * register:  # LLVM would round each half alone
        parameters, result, floats = {"x": "float"}, "i16", vector("float", register)
        steps = [
            *(f"%x{at} = {resized('x.whole', 'float', whole, register, at)}" for at in (0, register)),
            f"%rounded = call {vector('bfloat')} @{_ROUND_TWO}({floats} %x{register}, {floats} %x0)",
            f"%whole = bitcast {vector('bfloat')} %rounded to {vector('i16')}",
        ]
    elif kind == "round":
        parameters, result = {"x": "float"}, "i16"
        steps = [
            f"%rounded = fptrunc {vector('float')} %x.whole to {vector('bfloat')}",
            f"%whole = bitcast {vector('bfloat')} %rounded to {vector('i16')}",
        ]
    else:
        parameters, result, steps = {"x": "float", "a": "i32", "b": "i32"}, "float", []
        floats, halves, so_far = vector("float", register), vector("bfloat", 2 * register), "poison"
        for at in range(0, whole, register):
            for name, element in parameters.items():
                steps += [f"%{name}{at} = {resized(f'{name}.whole', element, whole, register, at)}"]
            steps += [
                f"%{name}{at}.halves = bitcast {vector('i32', register)} %{name}{at} to {halves}" for name in "ab"
            ]
            arguments = f"{floats} %x{at}, {halves} %a{at}.halves, {halves} %b{at}.halves"
            steps += [f"%sum{at} = call {floats} @{intrinsic}({arguments})"]
            joined = "%whole" if at + register == whole else f"%joined{at}"
            insertion = f"@llvm.vector.insert.v{whole}f32.v{register}f32"
            arguments = f"{vector('float')} {so_far}, {floats} %sum{at}, i64 {at}"
            steps += [f"{joined} = call {vector('float')} {insertion}({arguments})"]
            so_far = joined
    lines = []
    for name, element in parameters.items():
        lines += [f"%{name}.lanes = bitcast {given(element)} %{name} to {vector(element, lanes)}"]
        lines += [f"%{name}.whole = {resized(f'{name}.lanes', element, lanes, whole)}"]
    lines += [*steps, f"%lanes = {resized('whole', result, whole, lanes)}"]
    lines += [f"%result = bitcast {vector(result, lanes)} %lanes to {given(result)}", f"ret {given(result)} %result"]
    signature = ", ".join(f"{given(element)} %{name}" for name, element in parameters.items())
    return f"define linkonce_odr {given(result)} @voxc_{kind}_{lanes}({signature}) {{\n" + "\n".join(lines) + "\n}\n"


def _shuffled(call: Expr) -> Expr:
    """A shuffle is cheapest if it stays within 128 bits, so each 8 lanes give 4 to each half of a zipped vector."""
    if (lanes := _lanes(call)) % 8:
        raise AssertionError(f"only whole blocks of 8 lanes can be zipped, and this vector has {lanes}")
    order = sorted(range(lanes), key=lambda lane: lane % 8 // 4)
    if is_marked(call, UNZIPPED):
        return tirx.Shuffle(list(call.args), [order.index(lane) for lane in range(lanes)])
    halves = tirx.Shuffle(list(call.args), [lane + half for lane in order for half in (0, lanes)])
    return tirx.reinterpret(dtype_of(call), halves)


def _paired(call: Expr, analyzer: Any) -> Expr:
    low, high = call.args
    if all(isinstance(half, tvm.ir.TensorLoad) for half in call.args) and low.source.same_as(high.source):
        (first,), (second,), lanes = low.indices, high.indices, _lanes(call)
        if lanes > 1 and all(isinstance(at, tirx.Ramp) and _equals(at.stride, 2) for at in (first, second)):
            first, second = first.base, second.base
        if _lanes(first) == 1 and _equals(analyzer.simplify(second - first), 1):
            both = tirx.BufferLoad(low.source, [tirx.Ramp(first, index(1), 2 * lanes)])
            return tirx.reinterpret(dtype_of(call), both)
    return low.astype(dtype_of(call)) | high.astype(dtype_of(call)) << _filled(16, "uint32", call)


def _halves(words: Expr) -> tuple[Expr, Expr]:
    floats = str(tvm.DataType("float32").with_lanes(_lanes(words)))
    low, high = words << _filled(16, "uint32", words), words & _filled(0xFFFF0000, "uint32", words)
    return tirx.reinterpret(floats, low), tirx.reinterpret(floats, high)


def _filled(number: float, dtype: str, like: Expr) -> Expr:
    return tirx.Broadcast(tirx.const(number, dtype), _lanes(like)) if _lanes(like) > 1 else tirx.const(number, dtype)


def _equals(value: Expr, number: int) -> bool:
    return isinstance(value, tirx.IntImm) and value.value == number


def _lanes(value: Expr) -> int:
    return int(tvm.DataType(dtype_of(value)).lanes)
