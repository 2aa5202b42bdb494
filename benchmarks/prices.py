"""Fits a processor's prices to the times of the knobs that contend to be a default."""

import contextlib
import dataclasses
import math
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from voxc.autotune.builders import Builders
from voxc.autotune.runner import LocalRunner
from voxc.autotune.tasks import extract_tasks
from voxc.autotune.trials import Trials
from voxc.ir.kernel import Kernel
from voxc.ir.operators import TransposedConvolution
from voxc.prices import KINDS, NOMINAL, Work
from voxc.records.file import Record, read_records, this_processor
from voxc.records.knobs import restore
from voxc.schedules.choice import choose
from voxc.schedules.cpu.estimate import Estimate, EstimatedTemplate
from voxc.target import CpuTarget, load_target
from voxc_runtime import VoxcError

from .layer_file import Layer
from .tuning import layer_graph, weight_gradient_graph

_HOPELESS = 2  # times the cheapest estimate
_DOUBT = 0.1  # of an estimate's logarithm; it makes the choice of the cheapest smooth
_PULL = 0.1  # of each price's logarithm toward 0, so that work which was seldom seen keeps its nominal price
_FOLDS = 5


class Timed(NamedTuple):
    estimate: Estimate
    seconds: float
    threads: int


Kernels = Sequence[Sequence[Timed]]  # times compare only within one kernel


def measure_contenders(layers: Sequence[Layer], count: int, threads: int, file: Path) -> None:
    """Of each layer's heaviest kernel, and of every other layer's weight gradient. They are timed in turns."""
    target, done = _host(), {own.kernel for own in read_records(file)} if file.exists() else ()
    graphs = [layer_graph(layer.operator, True, layer.name) for layer in layers]
    plain = [layer for layer in layers if not isinstance(layer.operator, TransposedConvolution)]
    graphs += [weight_gradient_graph(layer.operator, f"{layer.name}, weight gradient") for layer in plain[::2]]
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Builders(Path(folder))) as builders:
        trials = Trials(builders, LocalRunner(Path(folder)), threads, file)
        for graph in graphs:
            task = max(extract_tasks(graph, target), key=lambda own: own.kernel.flops)
            if task.kernel in done:
                continue
            print(task.summary.name, file=sys.stderr)
            space, rng = task.space, random.Random(0)
            bar = _HOPELESS * space.default.cycles(task.kernel, target)
            rivals = [own for own in space.contenders(rng) if own.cycles(task.kernel, target) < bar]
            rng.shuffle(rivals)
            rivals.sort(key=lambda own: own not in space.defaults)
            nominal = choose(task.kernel, dataclasses.replace(target, prices=NOMINAL), "auto")
            trials.retime(task, list(dict.fromkeys([space.default, nominal, *rivals]))[1:count], math.inf)


def timed_kernels(records: Sequence[Record], target: CpuTarget) -> Kernels:
    kernels = defaultdict(list)
    for record in records:
        if record.seconds and isinstance(template := restore(record, target), EstimatedTemplate):
            assert isinstance(record.kernel, Kernel)
            timed = Timed(template.estimate(record.kernel, target), record.seconds, record.threads)
            kernels[record.kernel, record.threads].append(timed)
    return [own for own in kernels.values() if len(own) > 1]


def fit(kernels: Kernels) -> Work:
    """For the best choices, which a fit of the times themselves does not give. Only the ratios of prices matter."""

    def prices(logarithms: Sequence[float]) -> Work:
        return Work(1.0, *map(math.exp, logarithms))

    def expected_loss(kernel: Sequence[Timed], own: Work) -> float:
        chances = softmax(-np.log([_cycles(timed, own) for timed in kernel]) / _DOUBT)
        return float(chances @ np.log([timed.seconds for timed in kernel]))

    def total(logarithms: Sequence[float]) -> float:
        own = prices(logarithms)
        return sum(expected_loss(kernel, own) for kernel in kernels) + _PULL * sum(each**2 for each in logarithms)

    free = len(KINDS) - 1
    return prices(minimize(total, np.zeros(free), bounds=[(-3, 3)] * free).x)


def loss(kernel: Sequence[Timed], prices: Work) -> float:
    """How many times slower the cheapest candidate is than the fastest."""
    return min(kernel, key=lambda timed: _cycles(timed, prices)).seconds / min(timed.seconds for timed in kernel)


def held_out_losses(kernels: Kernels) -> list[float]:
    fits = [fit([own for at, own in enumerate(kernels) if at % _FOLDS != fold]) for fold in range(_FOLDS)]
    return [loss(kernel, fits[at % _FOLDS]) for at, kernel in enumerate(kernels)]


def fitted_table(file: Path) -> str:
    target = _host()
    records = [own for own in read_records(file) if (own.target, own.processor) == (target.name, this_processor())]
    if not (kernels := timed_kernels(records, target)):
        raise VoxcError(f"{file} has no times of {target.name} on this processor; measure some, with --candidates")
    nominal, held_out = map(statistics.geometric_mean, ([loss(k, NOMINAL) for k in kernels], held_out_losses(kernels)))
    prices = fit(kernels)
    lines = [
        f"# Fitted on {sum(map(len, kernels))} times of {len(kernels)} kernels on {this_processor()}.",
        f"# On kernels left out, the cheapest candidate takes {held_out:.3f} times the best; at 1 each, {nominal:.3f}.",
    ]
    return "\n".join([*lines, *(f"prices.{kind} = {getattr(prices, kind):.2f}" for kind in KINDS)])


def _host() -> CpuTarget:
    target = load_target("host")
    assert isinstance(target, CpuTarget)
    return target


def _cycles(timed: Timed, prices: Work) -> float:
    """On the threads that it was timed with, where a default must also allow for many more."""
    return timed.estimate.work.at(prices) * (1 + timed.threads / 2 / timed.estimate.tasks)
