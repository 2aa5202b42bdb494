import math
import operator
import pickle
import random

import numpy as np
import pytest

from voxc.ir.operators import Convolution
from voxc.ir.sizes import Undecided, assuming, at_sizes, bounds, evaluate, is_open, larger, named, smaller, typical
from voxc.te_ops.open_sizes import size_of
from voxc.te_ops.stages import index

D, H = named("D", 96), named("H", 40)


def draw(rng, depth):
    """A size, and the same arithmetic on ints."""
    if depth == 0:
        number = rng.randint(-6, 9)
        return rng.choice([(D, lambda d, h: d), (H, lambda d, h: h), (number, lambda d, h: number)])
    (a, plain_a), (b, plain_b) = draw(rng, depth - 1), draw(rng, rng.randrange(depth))
    function = rng.choice([operator.add, operator.sub, operator.mul, smaller, larger, operator.floordiv, operator.mod])
    if function in (operator.floordiv, operator.mod):
        number = rng.choice([-3, 2, 2, 3, 4, 8])
        b, plain_b = rng.choice([(number, lambda d, h: number)] * 3 + [(H + 1, lambda d, h: h + 1)])
    plain = {smaller: min, larger: max}.get(function, function)
    return function(a, b), lambda d, h: plain(plain_a(d, h), plain_b(d, h))


def test_arithmetic_and_bounds_agree_with_ints():
    rng = random.Random(0)
    for _ in range(1500):
        size, plain = draw(rng, rng.randint(1, 4))
        least, most = bounds(size)
        assert size_of(index(size)) == size
        for d, h in [(1, 1), *((rng.randint(1, 50), rng.randint(1, 9)) for _ in range(6))]:
            assert least <= evaluate(size, {"D": d, "H": h}) == plain(d, h) <= most


def test_equal_sizes_have_one_form():
    assert D // 2 // 4 == D // 8
    assert ((D - 1) // 2 + 1 - 1) // 2 + 1 == (D + 3) // 4
    assert -(-D // 2) == (D + 1) // 2
    assert (2 * D + 1) // 2 == D
    assert 32 * (D - 2) * (H + 1) // (H + 1) == 32 * D - 64
    assert (16 * assuming(D // 16, 1) + assuming(D % 16, 0, 1)) // 2 == 8 * assuming(D // 16, 1)
    assert type(D + 3 - D) is int
    assert np.int64(2) * D == D * np.int64(2) == D + D
    assert pickle.loads(pickle.dumps(D // 3 * H)) == H * (D // 3)


@pytest.mark.parametrize("misuse", [int, float, range, lambda size: size / 2, lambda size: [0][size], math.sqrt])
def test_a_size_is_never_its_typical_value_by_accident(misuse):
    with pytest.raises(TypeError):
        misuse(D)


def test_only_an_order_that_always_holds_is_given():
    assert D >= 1 and D + H > D and not D < 0
    for undecided in (lambda: D > 1, lambda: min(D, H), lambda: D <= 96):
        with pytest.raises(Undecided):
            undecided()


def test_a_description_is_fixed_at_given_sizes():
    layer = Convolution(batch=1, channels=2, filters=2, volume=(D, H, 8), kernel=(3, 3, 3))
    assert is_open(layer) and not is_open(typical(layer))
    assert typical(layer).out_volume == (94, 38, 6)
    assert at_sizes(layer, {"D": 5}).out_volume == (3, 38, 6)
