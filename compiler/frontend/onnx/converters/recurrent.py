"""LSTM, GRU and RNN, unrolled along their sequence. Every step has the same few kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....ir.sizes import is_open
from ..conversion import (
    Converter,
    Site,
    Value,
    array_of,
    compute,
    constant,
    dtype_of,
    is_constant,
    shape_of,
    shape_text,
)
from ..refusals import Limitation, Refusal
from .indexing import in_range

MOST_STEPS = 1024  # each is a dozen nodes or more
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}  # whether each goes backwards
# Which of the node's lists each activation takes its next number from.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "Affine", "ScaledTanh"), ("alpha", "beta")),
}

Activation = Callable[[Value], Value]
State = list[Value]  # the hidden state, and an LSTM's cell


def recurrent(site: Site) -> list[Value]:
    if (name := site.text("direction", "forward")) not in _DIRECTIONS:
        raise Refusal(f"has the unknown direction '{name}'; use {', '.join(_DIRECTIONS)}")
    directions, is_batch_first = _DIRECTIONS[name], site.attributes.get("layout", 0)
    x, weights, recurrence, biases, lengths, *initial, peepholes = (
        None if site.input(at) is None else site.widened(site.input(at)) for at in range(8)
    )
    initial = initial[: 1 + (site.operator == "LSTM")]
    if is_batch_first:
        x, *initial = (None if each is None else _swapped(site, each) for each in (x, *initial))
    _check_shapes(site, len(directions), x, initial)
    activations, outputs, finals = _activations(site, len(directions)), [], []
    for number, is_reversed in enumerate(directions):
        parameters = (_row(site, each, number) for each in (weights, recurrence, biases, peepholes))
        layer = _Layer(site, activations[number], *parameters)
        hidden, final = layer.run(x, [_row(site, each, number) for each in initial], lengths, is_reversed)
        outputs.append(hidden)
        finals.append(final)

    states = [_stacked(site, parts) for parts in zip(*finals)]
    sequence = _stacked(site, [hidden for step in zip(*outputs) for hidden in step])
    sequence = site.reshape(sequence, (len(outputs[0]), len(directions), *shape_of(sequence)[1:]))
    results = [sequence, *states]
    if is_batch_first:
        results = [site.node("Transpose", sequence, perm=(2, 0, 1, 3)), *(_swapped(site, each) for each in states)]
    return [site.cast(each, dtype_of(site.input(0))) for each in results][: len(site.used)]


class _Layer:
    """One direction. Each gate has products of its own, so that what follows one is that kernel's epilogue."""

    def __init__(
        self,
        site: Site,
        activations: Sequence[Activation],
        weights: Value,
        recurrence: Value,
        biases: Value,
        peepholes: Value,
    ) -> None:
        self._site, self._activations, gates = site, activations, _GATES[site.operator]
        self._weights, self._recurrence = _parts(site, weights, gates), _parts(site, recurrence, gates)
        self._biases, self._peepholes = _parts(site, biases, 2 * gates), _parts(site, peepholes, 3)

    def run(self, x: Value, initial: State, lengths: Value, is_reversed: bool) -> tuple[list[Value], State]:
        """Each step's hidden state, and the last state. Past a sample's length the one is 0, and the other stays."""
        site, (steps, samples, terms), size = self._site, shape_of(x), shape_of(self._recurrence[0])[0]
        rows = site.reshape(x, (steps * samples, terms))
        inputs = [
            site.reshape(site.node("Gemm", rows, weights, bias, transB=1), (steps, samples, size))
            for weights, bias in zip(self._weights, self._biases)
        ]
        zero = constant(0, dtype_of(x))
        state = [_filled(site, zero, (samples, size)) if each is None else each for each in initial]
        if lengths is not None:
            lengths = site.reshape(in_range(site, lengths, steps + 1, from_end=False), (*shape_of(lengths), 1))

        def where_longer(step: int, chosen: Value, other: Value) -> Value:
            if lengths is None:
                return chosen
            return site.node("Where", site.node("Greater", lengths, constant([[step]])), chosen, other)

        kinds: dict[str, Callable[..., State]] = {"RNN": self._plain, "GRU": self._gated, "LSTM": self._with_cell}
        hidden = []
        for step in reversed(range(steps)) if is_reversed else range(steps):
            new = kinds[site.operator]([_row(site, each, step) for each in inputs], *state)
            state = [where_longer(step, *pair) for pair in zip(new, state)]
            hidden.append(where_longer(step, new[0], zero))
        return hidden[:: -1 if is_reversed else 1], [where_longer(0, each, zero) for each in state]

    def _recurring(self, gate: int, hidden: Value) -> Value:
        bias = self._biases[len(self._weights) + gate]
        return self._site.node("Gemm", hidden, self._recurrence[gate], bias, transB=1)

    def _gate(self, activation: Activation, first: Value, *terms: Value) -> Value:
        total = self._site.node("Sum", first, *terms)
        if (limit := self._site.attributes.get("clip")) is not None:
            total = self._site.node("Clip", total, min=-limit, max=limit)
        return activation(total)

    def _plain(self, inputs: Sequence[Value], hidden: Value) -> State:
        return [self._gate(self._activations[0], self._recurring(0, hidden), inputs[0])]

    def _gated(self, inputs: Sequence[Value], hidden: Value) -> State:
        node, (f, g) = self._site.node, self._activations
        update, reset = (self._gate(f, self._recurring(gate, hidden), inputs[gate]) for gate in (0, 1))
        if self._site.attributes.get("linear_before_reset"):
            recalled = node("Mul", self._recurring(2, hidden), reset)
        else:
            recalled = self._recurring(2, node("Mul", reset, hidden))
        new = node("Mul", self._gate(g, recalled, inputs[2]), self._complement(update))
        return [node("Add", new, node("Mul", update, hidden))]

    def _with_cell(self, inputs: Sequence[Value], hidden: Value, cell: Value) -> State:
        """ONNX orders the gates as input, output, forget and cell."""
        node, (f, g, h) = self._site.node, self._activations

        def gate(number: int, seen: Value) -> Value:
            peephole = [] if self._peepholes[number] is None else [node("Mul", seen, self._peepholes[number])]
            return self._gate(f, self._recurring(number, hidden), inputs[number], *peephole)

        admitted = gate(0, cell)
        kept = self._complement(admitted) if self._site.attributes.get("input_forget") else gate(2, cell)
        new = self._gate(g, self._recurring(3, hidden), inputs[3])
        cell = node("Add", node("Mul", new, admitted), node("Mul", kept, cell))
        return [node("Mul", gate(1, cell), h(cell)), cell]

    def _complement(self, share: Value) -> Value:
        return self._site.node("Sub", constant(1, dtype_of(share)), share)


def _check_shapes(site: Site, directions: int, x: Value, initial: Sequence[Value]) -> None:
    """`x` and the initial states have the sequence, or the directions, as their first axis."""
    if len(shape_of(x)) != 3:
        raise Refusal(f"has an input of shape {shape_text(shape_of(x))}, and needs three axes; check the model")
    steps, samples, terms = shape_of(x)
    if is_open((steps, terms)):
        raise site.cannot_be_open("its sequence, which is unrolled" if is_open(steps) else "its features")
    if steps > MOST_STEPS:
        raise Refusal(
            f"has {steps:,} steps, and at most {MOST_STEPS:,} are unrolled; "
            "export it for a shorter sequence, with its states as inputs and outputs",
            Limitation.LONG_SEQUENCE,
        )
    size = site.attributes.get("hidden_size") or shape_of(site.input(2))[-1]
    rows = _GATES[site.operator] * size
    wanted = [
        ("W", site.input(1), (directions, rows, terms)),
        ("R", site.input(2), (directions, rows, size)),
        ("B", site.input(3), (directions, 2 * rows)),
        ("sequence_lens", site.input(4), (samples,)),
        ("P", site.input(7), (directions, 3 * size)),
        *(("an initial state", each, (directions, samples, size)) for each in initial),
    ]
    for name, value, shape in wanted:
        found = shape if value is None else shape_of(value)
        if len(found) != len(shape) or any(a != b and not is_open((a, b)) for a, b in zip(found, shape)):
            raise Refusal(f"has {name} of shape {shape_text(found)}, and needs {shape_text(shape)}; check the model")
        if name in "WRBP" and is_open(found):
            raise site.cannot_be_open("its weights")
        for pair in zip(found, shape):
            site.common(*pair)


def _activations(site: Site, directions: int) -> list[list[Activation]]:
    """Those of each direction."""
    count, spelled = len(_USUAL[site.operator]), {name.lower(): name for name in _ACTIVATIONS}
    names = [name.decode() for name in site.attributes.get("activations", ())] or _USUAL[site.operator] * directions
    if len(names) < count * directions or any(name.lower() not in spelled for name in names):
        raise Refusal(f"has the activations {names}, and needs {count * directions} of {', '.join(_ACTIVATIONS)}")
    numbers = {key: list(site.attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}

    def activation(name: str) -> Activation:
        given = {key: numbers[key].pop(0) for key in _ACTIVATIONS[name] if numbers[key]}
        if name not in ("Affine", "ScaledTanh"):
            return lambda x: site.node(name, x, **given)
        if len(given) < 2:  # no operator of these names is left to give defaults
            raise Refusal(f"has the activation {name} without its numbers; give activation_alpha and activation_beta")

        def times(x: Value, key: str) -> Value:
            return site.node("Mul", x, constant(given[key], dtype_of(x)))

        if name == "Affine":
            return lambda x: site.node("Add", times(x, "alpha"), constant(given["beta"], dtype_of(x)))
        return lambda x: times(site.node("Tanh", times(x, "beta")), "alpha")

    return [[activation(spelled[name.lower()]) for name in names[at * count :][:count]] for at in range(directions)]


def _row(site: Site, value: Value, number: int) -> Value:
    """An element of the first axis."""
    if value is None or is_constant(value):
        return None if value is None else constant(array_of(value)[number])
    count, *shape = shape_of(value)

    def row(source: Any, place: Any) -> Any:
        """The remainder keeps this from becoming a slice, which would be another kernel to compile for each step."""
        return compute("row", shape, lambda *at: source(place() % count, *at))

    return site.compute(row, value, constant(number))


def _parts(site: Site, value: Value, count: int) -> list[Value]:
    """Equal pieces of the first axis."""
    if value is None:
        return [None] * count
    rows, *rest = shape_of(value)
    return [_row(site, site.reshape(value, (count, rows // count, *rest)), number) for number in range(count)]


def _filled(site: Site, number: Value, shape: Sequence[int]) -> Value:
    if is_open(list(shape)):
        return site.node("Expand", number, sizes=list(shape))
    return constant(np.full(shape, array_of(number)))


def _swapped(site: Site, value: Value) -> Value:
    return site.node("Transpose", value, perm=(1, 0, *range(2, len(shape_of(value)))))


def _stacked(site: Site, parts: Sequence[Value]) -> Value:
    return site.node("Concat", *(site.reshape(each, (1, *shape_of(each))) for each in parts), axis=0)


CONVERTERS: dict[str, Converter] = dict.fromkeys(_GATES, recurrent)
