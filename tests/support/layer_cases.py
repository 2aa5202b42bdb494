"""Seeded random kernels of `ir.layers`, on views of any order with gaps, beside their float64 values."""

import math
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

from voxc.ir.formulas import GridSample
from voxc.ir.kernel import Applied
from voxc.ir.layers import Attention, LayerKernel, MatMul, RowNorm, Softmax
from voxc.ir.precision import HALVES, Precision
from voxc.ir.scalar import COPY, Elementwise
from voxc.ir.view import View


def numpy_dtype(dtype):
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def seen(flat, view):
    """The elements of a view, in the flat array that holds it."""
    return np.lib.stride_tricks.as_strided(flat, view.shape, [step * flat.itemsize for step in view.strides])


@dataclass
class Case:
    """Each method named for a layer draws one, and sets `kernel` and `expected`. `arrays` has its flat inputs."""

    labels: tuple
    dtype: str
    arrays: list = field(default_factory=list)

    def __post_init__(self):
        self.random = np.random.default_rng(list(repr((self.labels, self.dtype)).encode()))
        self.is_mixed = self.dtype in HALVES and self.pick(False, True)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def view(self, shape, dtype=None, order=None):
        """Most often row-major. It may be a slice of a larger tensor."""
        rank = len(shape)
        swapped, shuffled = (*range(rank - 2), rank - 1, rank - 2), tuple(self.random.permutation(rank).tolist())
        order = order or self.pick(tuple(range(rank)), tuple(range(rank)), swapped, shuffled)
        whole = [size + self.pick(0, 0, 0, 8, 8, 3) * (axis == order[-1]) for axis, size in enumerate(shape)]
        dtype = dtype or (self.pick(self.dtype, self.dtype, "float32") if self.is_mixed else self.dtype)
        return View(tuple(shape), View.in_order(whole, order, dtype).strides, dtype)

    def input(self, values, dtype=None, order=None):
        """Its view, and the values as they are stored. The gaps hold NaNs."""
        view = self.view(values.shape, dtype, order)
        flat = np.full(view.span, np.nan if "float" in view.dtype else 0, numpy_dtype(view.dtype))
        seen(flat, view)[...] = values
        self.arrays.append(flat)
        return view, torch.from_numpy(seen(flat, view).astype(np.float64))

    def normal(self, *shape):
        return self.random.standard_normal(shape)

    def factor(self, *shape, scale=1):
        """Its values fit the dtype, so that one which is stored wide loses nothing when it is rounded."""
        return self.input((self.normal(*shape) * scale).astype(numpy_dtype(self.dtype)))

    def finish(self, operator, inputs, expected, has_epilogue=True):
        epilogue, shape = Applied(), tuple(expected.shape)
        if has_epilogue and self.pick(False, True, True):
            view, operand = self.input(self.normal(*(self.pick(size, size, 1) for size in shape)))
            steps = Elementwise.chain([Elementwise.of("multiply"), Elementwise.of("leaky_relu", (0.25,))])
            epilogue, expected = (
                Applied(steps, (view.broadcast_to(shape),)),
                functional.leaky_relu(expected * operand, 0.25),
            )
        precision = Precision(self.dtype) if self.is_mixed and isinstance(operator, Attention | MatMul) else None
        self.kernel = LayerKernel(operator, tuple(inputs), epilogue, self.view(shape), precision)
        self.expected = expected.numpy()
        return self

    def attention(self):
        queries, keys = self.pick(8, 13, 32, 70), self.pick(2, 16, 45, 96, 140)
        terms, channels = self.pick(3, 8, 12, 16, 48, 128, 136), self.pick(3, 8, 12, 16, 48, 128, 120)
        q, k, v = (
            self.factor(2, 2, queries, terms, scale=self.pick(1, 6)),
            self.factor(2, self.pick(1, 2), keys, terms),
            self.factor(self.pick(1, 2), 2, keys, channels),
        )
        scale = self.pick(1, 1, -1) / math.sqrt(terms)
        inputs, batches, scores = [q[0], k[0], v[0]], [(2, 2)] * 3, scale * q[1] @ k[1].mT
        adjust, listed = COPY, ()
        if (masks := self.pick("none", "bias", "listed")) != "none":
            shape = (self.pick(1, 2), 2, *self.pick((keys, queries), (keys, queries), (1, queries), (keys, 1)))
            view, bias = self.input(self.normal(*shape), order=(0, 1, 2, 3))
            inputs, batches, scores, adjust = (
                [*inputs, view],
                [*batches, (2, 2)],
                scores + bias.mT,
                Elementwise.of("add"),
            )
        if masks == "listed":
            hidden = self.random.random((3, keys, queries + -queries % 16)) < 0.3
            hidden[:, -1] = False
            view, table = self.input(np.where(hidden, -np.inf, 0), order=(0, 1, 2))
            pick_view, picks = self.input(self.random.integers(3, size=(4, 1, 1)), "int64")
            scores = scores + table[picks.long().view(2, 2)][..., :queries].mT
            inputs, batches, listed = [*inputs, view, pick_view], [*batches, (4,), (4,)], (4,)
            adjust = Elementwise.chain([adjust, adjust])
        layer = Attention(scale, adjust, tuple(batches), "none", listed)
        return self.finish(layer, inputs, scores.softmax(-1) @ v[1], has_epilogue=False)

    def matmul(self):
        rows, columns, terms = self.pick(16, 21, 72), self.pick(16, 37, 80), self.pick(2, 16, 24, 77, 200)
        left, right = self.factor(2, self.pick(1, 2), rows, terms), self.factor(self.pick(1, 2), 2, terms, columns)
        return self.finish(MatMul(), [left[0], right[0]], left[1] @ right[1])

    def rows(self):
        length, axis = self.pick(1, 3, 24, 96, 100, 1000, 4096), self.pick(0, 1, 2, 2)
        shape = [self.pick(1, 3), self.pick(2, 5, 8, 40) if length < 1000 else self.pick(1, 8)]
        shape.insert(axis, length)
        view, x = self.input(self.normal(*shape) * 3 + (0 if self.dtype in HALVES else 1000))
        if self.pick(False, True):
            return self.finish(Softmax(axis), [view], x.softmax(axis))
        centred = x - x.mean(axis, keepdim=True) if (is_centred := self.pick(False, True)) else x
        expected = centred / (centred.square().mean(axis, keepdim=True) + 1e-5).sqrt()
        return self.finish(RowNorm(axis, 1e-5, is_centred), [view], expected)

    def grid_sample(self):
        volume = [self.pick(1, 2, 5, 9) for _ in range(self.pick(2, 3))]
        rank, points, shape = len(volume), self.pick(1, 7, 150), (2, self.pick(1, 3, 8, 20, 40), *volume)
        view, x = self.input(self.normal(*shape), order=self.pick(None, (0, *range(2, rank + 2), 1)))
        grid_view, grid = self.input(self.normal(2, points, rank), "float64" if self.dtype == "float64" else "float32")
        layer = GridSample(
            self.pick(False, False, True), self.pick("zeros", "border", "reflection"), self.pick(False, True)
        )
        settings = ("nearest" if layer.is_nearest else "bilinear", layer.padding, layer.align_corners)
        expected = functional.grid_sample(x, grid.view(2, *[1] * (rank - 1), points, rank), *settings)
        return self.finish(layer, [view, grid_view], expected.flatten(2))


class DenseCase(Case):
    """Every view has the case's dtype and no gaps, and is row-major unless it is given an order."""

    def pick(self, *options):
        return options[0]
