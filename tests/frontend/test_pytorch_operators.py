"""PyTorch's layers and functions against PyTorch itself, as a module and through `torch.compile`, on seeded cases.

`VOXC_PYTORCH_CASES=5000` searches longer, and so does `VOXC_OPEN_CASES=1000` with open sizes.
"""

import copy
import itertools
import os
import random
import re
from collections import Counter

import pytest
import torch
from cases import LIMITS
from pytorch_cases import LAYERS, NAMES, draw, open_axes, resized, tensors_of
from torch import nn

import voxc
import voxc_runtime

CASES = int(os.environ.get("VOXC_PYTORCH_CASES", 200))
OPEN_CASES = int(os.environ.get("VOXC_OPEN_CASES", 8))
TOGETHER = 50  # in one module, since tracing and linking one costs more than its kernels
ORDER = random.Random(0).sample(NAMES, len(NAMES))

pytestmark = pytest.mark.filterwarnings("ignore")


class One(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.function, self.layer, self.fixed = case.function, case.layer, case.fixed
        for place, tensor in enumerate(case.tensors):
            self.register_buffer(f"t{place}", tensor if case.fixed[place] else None)

    def forward(self, inputs):
        tensors = [getattr(self, f"t{place}") if fixed else inputs[place] for place, fixed in enumerate(self.fixed)]
        return tensors_of(self.function(self.layer, tensors))


class Many(nn.ModuleList):
    def forward(self, inputs):
        return [tensor for case, own in zip(self, inputs) for tensor in case(own)]


def as_module(network, inputs):
    results = voxc.compile(network, example_inputs=(inputs,)).run(dict(zip(names(inputs), tensors_of(inputs))))
    return [torch.tensor(each) for each in results.values()]


def names(inputs):
    return [f"inputs_{case}_{at}" for case, own in enumerate(inputs) for at, x in enumerate(own) if x is not None]


def as_backend(network, inputs):
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        return torch.compile(network, backend="voxc", fullgraph=True, dynamic=False)(inputs)


def distance(found, wanted):
    """Relative to the largest value, or to the inputs' scale. A NaN or an infinity must be the same."""
    found, wanted = found.double(), wanted.double()
    differences = (found - wanted).abs().nan_to_num(torch.inf, torch.inf)
    differences[(found == wanted) | (found.isnan() & wanted.isnan())] = 0
    return differences.max() / wanted.nan_to_num(0, 0, 0).abs().max().clamp(min=1)


def in_float64(case):
    tensors = [each.double() if each.is_floating_point() else each for each in case.tensors]
    return tensors_of(case.function(copy.deepcopy(case.layer).double(), tensors))


def fault(case, results):
    for place, wanted in enumerate(tensors_of(case.function(case.layer, case.tensors))):
        found = results[place]
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            return f"result {place} is {found.dtype}{list(found.shape)}, not {wanted.dtype}{list(wanted.shape)}"
        limit = LIMITS.get(str(wanted.dtype).removeprefix("torch."), 0)
        if (error := distance(found, wanted)) > limit:
            exact = in_float64(case)[place]  # where PyTorch's own rounding is past the limit, its error is the limit
            if not distance(found, exact) <= max(limit, 3 * distance(wanted, exact).nan_to_num(posinf=0)):
                return f"result {place} is off by {error:.3g}"
    return None


def findings(way, cases):
    inputs = [[None if fixed else x for x, fixed in zip(case.tensors, case.fixed)] for case in cases]
    try:
        results = list(way(Many(map(One, cases)).eval(), inputs))
    except Exception as error:
        if len(cases) == 1:
            return [f"{way.__name__}: {cases[0]}: {error!r:.400}"]
        named = re.search(r"in the layer '(\d+)", str(error))
        start, end = (int(named[1]), int(named[1]) + 1) if named else (0, len(cases) // 2)
        return findings(way, cases[start:end]) + findings(way, cases[:start] + cases[end:])
    found = []
    for case in cases:
        own = [results.pop(0) for _ in tensors_of(case.function(case.layer, case.tensors))]
        found += [f"{way.__name__}: {case}: {said}" for said in [fault(case, own)] if said]
    return found


def test_every_layer_is_drawn():
    """Containers and losses are made of what is drawn. The others are refused."""
    left = "Loss|Lazy|Base|Module|Parameter|Container|Sequential|Identity|Transformer(..coder)?$"
    assert {
        name for name in nn.modules.__all__ if not re.search(f"{left}|Options|Fractional|Bag|CrossMap", name)
    } == set(LAYERS)


@pytest.mark.parametrize("first", range(0, CASES, TOGETHER))
@torch.no_grad()
def test_against_pytorch(first, monkeypatch):
    monkeypatch.setattr(torch.fx.config, "do_not_emit_stack_traces", True)  # they are slow to gather
    cases = [draw(ORDER[number % len(ORDER)], number) for number in range(first, first + TOGETHER)]
    if found := findings(as_module, cases) + findings(as_backend, cases):
        pytest.fail("\n".join(found), pytrace=False)


def with_open_sizes(number):
    """How a case and the same call at other sizes end: "right", "refused" or "refused at the call"."""
    name, generator = ORDER[number % len(ORDER)], random.Random(number)
    case = next(each for seed in itertools.count(number) if (each := draw(name, seed)).tensors[0].dim())
    axes = open_axes(case, generator)
    inputs = [None if fixed else x for x, fixed in zip(case.tensors, case.fixed)]
    shapes = {f"inputs_{at}": shape for at, shape in axes.items()}
    try:
        module = voxc.compile(One(case), example_inputs=(inputs,), input_shapes=shapes)
    except voxc.VoxcError as refusal:
        print(f"refused: {case}, {shapes}: {refusal}")
        assert re.search(r"open|fixes the size|[Gg]ive a (number|size)", str(refusal))
        yield "refused"
        return
    for other in (case, *resized(case, axes, generator)):
        try:
            results = module.run({f"inputs_{at}": x for at, x in enumerate(other.tensors) if not other.fixed[at]})
        except voxc_runtime.ArgumentError as refusal:
            print(f"refused at the call: {other}: {refusal}")
            assert other is not case and re.search("axis|was compiled for", str(refusal))
            yield "refused at the call"
        else:
            assert not fault(other, [torch.tensor(each) for each in results.values()]), f"{other}, {shapes}"
            yield "right"


@torch.no_grad()
def test_open_sizes_are_right_or_refused(monkeypatch):
    monkeypatch.setattr(torch.fx.config, "do_not_emit_stack_traces", True)
    ends = Counter(end for number in range(OPEN_CASES) for end in with_open_sizes(number))
    assert ends["refused"] <= OPEN_CASES / 4
    assert ends["refused at the call"] <= ends["right"] / 4
    assert ends["right"] >= 3 * OPEN_CASES  # so most ran at other sizes too
