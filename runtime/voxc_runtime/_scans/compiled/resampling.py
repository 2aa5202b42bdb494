"""Resamples a volume with a module's kernel."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..._arrays import Array
from ..._module import Module
from ..blend import Share
from ..splines import Pass, shape_after
from .boxes import Box, outermost_first
from .workers import Worker, working


def resampled_on_host(module: Module, threads: int, volume: Array, passes: Sequence[Pass], share: Share) -> Array:
    """A `Resampler`, once it has the first two. The module is for a processor."""
    volume = np.require(volume, np.float32, "A")
    result = np.empty_like(volume, shape=shape_after(volume.shape, passes))
    with working(module, threads) as worker:
        resample(worker, Box.of(volume), passes, Box.of(result))
    return result


def resample(worker: Worker, source: Box, passes: Sequence[Pass], target: Box) -> None:
    """There is at least one pass. What lies between two has the source's order in memory."""
    order = outermost_first(source.strides, source.shape)
    source = source.turned(order)
    for number, (axis, matrix, bounds) in enumerate(passes, 1):
        along = order.index(axis)
        shape = [matrix.shape[0] if each == along else size for each, size in enumerate(source.shape)]
        result = target.turned(order) if number == len(passes) else worker.empty(shape)
        limits = [np.array(limit, np.float32, ndmin=3).transpose(order) for limit in bounds or (-np.inf, np.inf)]
        low, high = (_broadcast(worker.upload(limit)) for limit in limits)
        rows = [worker.upload(each) for each in (matrix.indptr.astype("i4"), matrix.indices.astype("i4"), matrix.data)]
        across = replace(source, strides=tuple(stride * (each != along) for each, stride in enumerate(source.strides)))
        boxes = [word for box in (result, across, low, high) for word in box.words(3)]
        worker.launch("resample", *boxes, *(each.address for each in rows), along, source.strides[along], *shape)
        source = result


def _broadcast(box: Box) -> Box:
    return replace(box, strides=tuple(stride * (size > 1) for size, stride in zip(box.shape, box.strides)))
