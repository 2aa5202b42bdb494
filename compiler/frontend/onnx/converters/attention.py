"""ONNX's Attention, as the products, masks and softmax that define it. The passes join them again.

RotaryEmbedding, which turns its queries and keys, is here too.
"""

import math
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from tvm import relax, tirx

from ....ir.formulas import Pad
from ....ir.sizes import bounds, is_open
from ....te_ops.functions import like
from ..conversion import Converter, Site, Value, compute, constant, dtype_of, shape_of, shape_text
from ..refusals import Refusal
from .indexing import in_range

_PADS_MASKS = 24  # the first operator set that does


def attention(site: Site) -> list[Value]:
    heads = [site.attributes.get(f"{name}_num_heads") for name in ("q", "kv", "kv")]
    queries, keys, values = (_in_heads(site, x, count) for x, count in zip(site.inputs, heads))
    past = shape_of(site.input(4))[2] if site.input(4) is not None else 0
    if site.input(4) is not None:
        pairs = (site.matched(pair, (-4,)) for pair in zip(site.inputs[4:6], (keys, values)))
        keys, values = (site.emit(relax.op.concat(pair, 2)) for pair in pairs)
    present, dtype = [keys, values], dtype_of(queries)
    queries, keys, values = site.matched([queries, *site.matched([keys, values], (-2,))], (-4,))
    (samples, count, length, terms), (_, groups, known, _) = shape_of(queries), shape_of(keys)
    if is_open((count, groups, terms)):
        raise site.cannot_be_open("its heads")
    if count % groups:
        raise Refusal(f"has {count} heads of queries for {groups} of keys; check the model")

    def product(a: Value, b: Value) -> Value:
        """A group of heads shares its keys and values."""
        a = site.reshape(a, (samples, groups, count // groups, *shape_of(a)[2:]))
        result = site.emit(relax.op.matmul(a, site.reshape(b, (samples, groups, 1, *shape_of(b)[2:]))))
        return site.reshape(result, (samples, count, *shape_of(result)[3:]))

    queries, keys, values = (site.cast(x, dtype_of(site.widened(queries))) for x in (queries, keys, values))
    scale = constant(site.attributes.get("scale", terms**-0.5), dtype_of(queries))
    stages = [product(site.emit(queries * scale), site.emit(relax.op.permute_dims(keys, (0, 1, 3, 2))))]
    cap = site.attributes.get("softcap", 0)
    stages.append(site.pointwise(lambda x, cap: tirx.tanh(x / cap) * cap, stages[0], cap) if cap > 0 else stages[0])
    stages.append(scores := _masked(site, stages[1], past))
    weights = site.emit(relax.op.nn.softmax(scores, -1))
    if scores is not stages[1] and known != 0:  # a query that may see no key gives 0
        top = site.emit(relax.op.max(scores, -1, keepdims=True))
        is_void = site.emit(relax.op.equal(top, constant(-math.inf, dtype_of(top))))
        weights = site.emit(relax.op.where(is_void, constant(0, dtype_of(top)), weights))
    result = site.cast(product(weights, values), dtype)
    if len(shape_of(site.input(0))) == 3:
        result = site.emit(relax.op.permute_dims(result, (0, 2, 1, 3)))
        result = site.reshape(result, (samples, length, count * shape_of(values)[3]))
    shown = [*stages, weights][site.attributes.get("qk_matmul_output_mode", 0)]
    return [result, *present, site.cast(shown, dtype)][: len(site.used)]


def _in_heads(site: Site, x: Value, heads: int | None) -> Value:
    if len(shape := shape_of(x)) == 4:
        return x
    if len(shape) != 3 or not heads or heads < 0 or shape[2] % heads != 0:
        raise Refusal(f"cannot cut {shape_text(shape)} into {heads} heads; check q_num_heads and kv_num_heads")
    return site.emit(relax.op.permute_dims(site.reshape(x, (*shape[:2], heads, shape[2] // heads)), (0, 2, 1, 3)))


def _over_all_keys(site: Site, mask: Value, keys: int) -> Value:
    """From operator set 24 on, the keys past a mask's end are hidden. Before it, a mask only broadcasts."""
    shape = shape_of(mask)
    if site.opset < _PADS_MASKS or not shape or bounds(keys - shape[-1])[1] <= 0:
        return mask
    site.require(keys - shape[-1] + 1, "positive", "have a mask that is longer than its keys")
    return site.claim(Pad((0,) * len(shape)), [mask, constant(-math.inf, dtype_of(mask))], (*shape[:-1], keys))


def _masked(site: Site, scores: Value, past: int) -> Value:
    """A mask that follows from the places is a comparison of a column with a row, and so is never stored."""
    (samples, _, length, known), dtype = shape_of(scores), dtype_of(scores)
    if (mask := site.input(3)) is not None:
        if dtype_of(mask) == "bool":
            mask = site.emit(relax.op.where(mask, constant(0, dtype), constant(-math.inf, dtype)))
        scores, mask = site.broadcastable([scores, _over_all_keys(site, site.cast(mask, dtype), known)])
        axes = zip_longest(shape_of(mask)[::-1], shape_of(scores)[::-1])
        if any(size not in (None, 1, whole) for size, whole in axes):
            raise Refusal(
                f"has a mask of shape {shape_text(shape_of(mask))}, which does not broadcast to its scores of "
                f"{shape_text(shape_of(scores))}; a short mask is padded only from operator set {_PADS_MASKS} on"
            )
        scores = site.emit(relax.op.add(scores, mask))

    def places(*shape: int) -> Value:
        return site.compute(lambda: compute("place", shape, lambda *at: (at[0] + at[1]).astype(dtype)))

    def hidden(is_hidden: Callable[[Any, Any], Any], limit: Value) -> Value:
        def added(x: Any, key: Any, limit: Any) -> Any:
            return x + tirx.Select(is_hidden(key, limit), like(x, -math.inf), like(x, 0))

        return site.pointwise(added, scores, places(1, known), limit)

    def moved(places: Value, distance: int) -> Value:
        return site.emit(places + site.cast(site.number(distance), dtype))

    queries = moved(places(length, 1), past)
    if site.input(6) is not None:  # the keys that each sample has; its queries are the last of them
        filled = site.reshape(site.cast(site.input(6), dtype), (samples, 1, 1, 1))
        scores = hidden(lambda key, count: key >= count, filled)
        queries = site.emit(moved(queries, -length) + filled)
    left, right = (site.attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    if (right := 0 if site.attributes.get("is_causal") else right) >= 0:
        scores = hidden(lambda key, last: key > last, moved(queries, right))
    return hidden(lambda key, first: key < first, moved(queries, -left)) if left >= 0 else scores


def rotary_embedding(site: Site) -> Value:
    x, places = site.widened(site.input(0)), site.input(3)
    shape, heads = shape_of(x), site.attributes.get("num_heads", 0)
    if is_open(shape[-1:]):
        raise site.cannot_be_open("its heads")
    if len(shape) == 3 and heads > 0 and not shape[2] % heads:
        x = site.reshape(x, (*shape[:2], heads, shape[2] // heads))
    elif len(shape) != 4:
        raise Refusal(f"cannot cut {shape_text(shape)} into {heads} heads; check num_heads")
    *outer, terms = shape_of(x)
    turned = site.attributes.get("rotary_embedding_dim") or terms
    tables = [site.widened(table) for table in site.inputs[1:3]]
    if places is not None:
        places = in_range(site, places, shape_of(tables[0])[0], from_end=False)
        tables = [site.node("Gather", table, places) for table in tables]
    sizes = list(map(shape_of, tables))
    if not 0 < turned <= terms or turned % 2 or any(len(size) != 3 or size[2] != turned // 2 for size in sizes):
        raise Refusal(
            f"cannot turn {turned} of the {terms} terms of a head by angles of shape {shape_text(sizes[0])}; "
            "check rotary_embedding_dim and the caches"
        )
    cosines, sines = (_with_unit_axis(site, table, 1 if len(shape) == 4 else 2) for table in tables)

    def part(start: int, end: int, step: int = 1) -> Value:
        return site.node("Slice", x, starts=[start], ends=[end], axes=[3], steps=[step])

    is_interleaved, half = site.attributes.get("interleaved"), turned // 2
    a, b = (part(0, turned, 2), part(1, turned, 2)) if is_interleaved else (part(0, half), part(half, turned))
    real = site.node("Sub", site.node("Mul", a, cosines), site.node("Mul", b, sines))
    imaginary = site.node("Add", site.node("Mul", a, sines), site.node("Mul", b, cosines))
    if not is_open((outer, shape_of(real))) and shape_of(real) != (*outer, half):
        raise Refusal(
            f"has angles of shape {shape_text(sizes[0])} for an input of {shape_text(shape)}; check the model"
        )
    parts = [real, imaginary]
    if is_interleaved:
        pairs = site.node("Concat", *(_with_unit_axis(site, each, 4) for each in parts), axis=4)
        parts = [site.reshape(pairs, (*shape_of(real)[:3], turned))]
    result = site.node("Concat", *parts, *([part(turned, terms)] if turned < terms else []), axis=3)
    return site.cast(site.reshape(result, (*shape_of(result)[: len(shape) - 1], shape[-1])), dtype_of(site.input(0)))


def _with_unit_axis(site: Site, x: Value, axis: int) -> Value:
    return site.reshape(x, (*shape_of(x)[:axis], 1, *shape_of(x)[axis:]))


CONVERTERS: dict[str, Converter] = {"Attention": attention, "RotaryEmbedding": rotary_embedding}
