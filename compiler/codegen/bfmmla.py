"""Turns a register tile of dot products into ARM's BFMMLA, which multiplies two rows by two columns over two pairs.

Its sums are 2x2 blocks, so two rows of a tile swap halves before the loop and again after it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import sym, tirx

from ..te_ops.functions import dtype_of
from ..te_ops.stages import DOT, PAIR, Expr, index
from .formulas import find, is_marked
from .lanes import Structure, hidden
from .stages import statements_of

_LEFT, _RIGHT = (0, 1, 4, 5), (2, 3, 6, 7)  # of the lanes of two rows
_ZIPS = (0, 4, 1, 5), (2, 6, 3, 7)  # two steps of the first two columns, and of the other two


class _Term(NamedTuple):
    store: Any
    word: Expr  # the pair that its row gives
    columns: Expr


def with_blocks(function: Any) -> Any:
    """It goes after unrolling. A row or a step that has no partner keeps its dot product."""
    return tvm_ffi.structural_map(function, (tirx.For, _in_blocks))


def _in_blocks(loop: Any) -> Any:
    statements = statements_of(loop.body)
    others, terms = (
        [each for each in statements if isinstance(each, tirx.Evaluate)],
        list(filter(None, map(_term, statements))),
    )
    if len(others) + len(terms) < len(statements):
        return loop
    totals, alike = defaultdict(list), defaultdict(list)
    for term in terms:
        totals[term.store.buffer, Structure(term.store.indices[0])].append(term)
    for row in totals.values():
        alike[tuple(Structure(term.columns) for term in row)].append(row)
    pairs = [pair for rows in alike.values() if len(rows[0]) % 2 == 0 for pair in zip(rows[::2], rows[1::2])]
    if not pairs or any(find(term.store.indices[0], tvm.ir.Var) for term in terms):
        return loop

    taken = {id(term) for pair in pairs for row in pair for term in row}
    steps = range(0, max(len(upper) for upper, _ in pairs), 2)
    blocks = (each for at in steps for pair in pairs for each in _products(*(row[at : at + 2] for row in pair)))
    body = tirx.stmt_seq(*others, *blocks, *(term.store for term in terms if id(term) not in taken))

    def swapped() -> Any:
        return tirx.stmt_seq(*(_swap(upper[0].store, lower[0].store) for upper, lower in pairs))

    return tirx.stmt_seq(swapped(), tirx.For(loop.loop_var, loop.min, hidden(loop.extent), loop.kind, body), swapped())


def _term(store: Any) -> _Term | None:
    """Of `total = total + dot(broadcast(word), columns)`, on one register."""
    if not isinstance(store, tirx.BufferStore) or not isinstance(store.value, tirx.Add):
        return None
    total, dot = store.value.a, store.value.b
    is_dot = is_marked(dot, DOT) and dtype_of(dot) == "float32x4"
    if not is_dot or not tvm_ffi.structural_equal(total, _total(store)):
        return None
    word, columns = sorted(dot.args, key=lambda factor: not isinstance(factor, tirx.Broadcast))
    return _Term(store, word.value, columns) if isinstance(word, tirx.Broadcast) else None


def _products(upper: Sequence[_Term], lower: Sequence[_Term]) -> list[Any]:
    """Of two steps."""
    products = []
    for terms, lanes in zip((upper, lower), _ZIPS if upper else ()):
        rows = tirx.Shuffle([_words(upper), _words(lower)], list(range(4)))
        columns, store = tirx.Shuffle([term.columns for term in upper], list(lanes)), terms[0].store
        block = tirx.call_pure_extern("float32x4", "voxc_block_4", _total(store), rows, columns)
        products.append(tirx.BufferStore(store.buffer, block, store.indices))
    return products


def _words(terms: Sequence[_Term]) -> Expr:
    """Those of a row's two steps: one load, if its four channels are neighbours."""
    words = [term.word for term in terms]
    loads = [
        half for word in words if is_marked(word, PAIR) for half in word.args if isinstance(half, tvm.ir.TensorLoad)
    ]
    distances = [sym.Analyzer().simplify(load.indices[0] - loads[0].indices[0]) for load in loads]
    is_one_buffer = all(load.source.same_as(loads[0].source) for load in loads)
    if not is_one_buffer or [getattr(distance, "value", None) for distance in distances] != [0, 1, 2, 3]:
        return tirx.Shuffle(words, [0, 1])
    return tirx.reinterpret("uint32x2", tirx.BufferLoad(loads[0].source, [tirx.Ramp(loads[0].indices[0], index(1), 4)]))


def _swap(upper: Any, lower: Any) -> Any:
    both = tirx.Var("both", "float32x8")
    halves = zip((upper, lower), (_LEFT, _RIGHT))
    stores = (tirx.BufferStore(row.buffer, tirx.Shuffle([both], list(lanes)), row.indices) for row, lanes in halves)
    return tirx.stmt_seq(tirx.Bind(both, tirx.Shuffle([_total(upper), _total(lower)], list(range(8)))), *stores)


def _total(store: Any) -> Expr:
    return tirx.BufferLoad(store.buffer, store.indices)
