"""Slices, gathers, scatters and concatenations that only move elements."""

import os

import numpy as np
import pytest
from fused import checked
from models import Net


def rolled(net, x, axis, shift):
    return net.Concat(net.Slice(x, [shift], [99], [axis]), net.Slice(x, [0], [shift], [axis]), axis=axis)


def test_a_padded_roll_is_one_kernel():
    net = Net()
    x = net.Pad(net.input((8, 8, 8, 96)), [0, 0, 0, 0, 6, 6, 6, 0])  # so that a task takes half of a rolled axis
    assert len(checked(net, rolled(net, rolled(net, rolled(net, x, 0, 3), 1, 3), 2, 3), target="x86-avx512")) == 1


def test_shifted_windows_are_cut_and_joined_in_one_kernel_each():
    net = Net()
    x = rolled(net, net.Pad(net.input((7, 10, 8)), [0, 0, 0, 1, 2, 0]), 1, 2)
    windows = net.Reshape(net.Transpose(net.Reshape(x, [2, 4, 3, 4, 8]), perm=[0, 2, 1, 3, 4]), [6, 16, 8])
    windows = net.Reshape(net.Softmax(windows), [2, 3, 4, 4, 8])
    x = rolled(net, net.Reshape(net.Transpose(windows, perm=[0, 2, 1, 3, 4]), [8, 12, 8]), 1, 10)
    assert len(checked(net, net.Slice(x, [0, 0], [7, 10]))) == 3


def test_planes_that_are_written_in_place_need_no_scatter():
    net = Net()
    x = net.input((2, 4, 5, 3))
    for plane in range(3):
        changed = net.Unsqueeze(net.Mul(net.Gather(x, plane, axis=3), plane + 2.0), [3])
        x = net.ScatterElements(x, np.full((2, 4, 5, 1), plane), changed, axis=3)
    kernels = checked(net, net.GatherND(net.Transpose(x, perm=[3, 0, 1, 2]), [[2], [1], [0]]))
    assert sum("multiply" in kernel for kernel in kernels) == 3 >= len(kernels) - 1


@pytest.mark.parametrize("move", ["roll", "tile"])
def test_a_falling_index_that_wraps(move):
    net = Net()
    x = net.input((4, 6))
    x = rolled(net, x, 1, 2) if move == "roll" else net.Tile(x, [1, 2])
    checked(net, net.Slice(x, [-4 if move == "tile" else 4], [-99], [1], [-2]))


@pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 3))))
def test_random_moves(seed):
    net = Net(seed=seed)
    draw = net.random.integers
    x, shape = net.input((4, 5, 6)), [4, 5, 6]
    for _ in range(7):
        axis = int(draw(3))
        size, kind = shape[axis], draw(5)
        taken = range(size)[int(draw(size)) :: int(net.random.choice([1, 1, 2, -1, -2]))]
        if kind == 0:
            x, shape[axis] = net.Concat(x, net.Neg(x), net.Abs(x), axis=axis), 3 * size
        elif kind == 1:
            order = net.random.permutation(3).tolist()
            x, shape = net.Transpose(x, perm=order), [shape[own] for own in order]
        elif kind == 2 and size > 1:
            x = rolled(net, x, axis, int(draw(1, size)))
        elif kind == 3:
            x, shape[axis] = net.Gather(x, list(taken), axis=axis), len(taken)
        else:
            x, shape[axis] = net.Slice(x, [taken.start], [99 * taken.step], [axis], [taken.step]), len(taken)
    checked(net, x)
