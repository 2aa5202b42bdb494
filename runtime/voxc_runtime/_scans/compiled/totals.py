"""Memory for the bars' totals. A finished bar's serves a later one, since new pages cost more than the blending."""

import math
from collections.abc import Sequence

import numpy as np

from .boxes import Box
from .workers import Worker

_MOST_SLACK = 1.125  # of a block over the bar that takes it


class Totals:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._spare: list[Box] = []  # whole blocks, the smallest first
        nowhere = worker.upload(np.full(1, -1, np.int32))
        self._nowhere = Box(nowhere.address, (1,), (0,), owner=nowhere)

    def zeros(self, shape: Sequence[int]) -> Box:
        size = math.prod(shape)
        block = next((each for each in self._spare if size <= each.shape[0] <= size * _MOST_SLACK), None)
        if block:
            self._spare.remove(block)
            rows = Box.dense(block.address, [*shape[:2], 1, math.prod(shape[2:])])
            self._worker.cut(rows, rows, [self._nowhere] * 3)
        else:
            wanted = size
            while self._spare and wanted > 0:  # so that spare blocks never add to the peak
                wanted -= self._spare.pop().shape[0]
            block = self._worker.zeros([size])
        return Box.dense(block.address, shape, owner=block)

    def give_back(self, totals: Box) -> None:
        self._spare = sorted([*self._spare, totals.owner], key=lambda block: block.shape)
