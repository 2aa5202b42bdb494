"""This checkout against another: each compiles its own modules, and one process times them all in turns."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import voxc_runtime
from voxc.ir.operators import Convolution, TransposedConvolution
from voxc_runtime import Module, VoxcError
from voxc_runtime._arrays import Array
from voxc_runtime._measuring.accuracy import OPERATOR_LIMIT, network_limit

from . import networks
from .checkouts import Checkout, Job, digest
from .layer_file import Layer
from .measure import Settings, Side, Timing, errors_of, time_in_turns
from .sides import voxc_side

OTHER, THIS = "other", "this"
_PAUSE = 0.01  # seconds; voxc's idle threads spin for a fiftieth of that
_NETWORK_SOURCES = [Path(__file__).with_name(name) for name in ("networks.py", "modern.py", "zoo.py")]


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    shape: str
    modules: Mapping[str, str]  # each layout's, by the name under which a checkout keeps it
    limit: float  # of either side's error
    input_file: Path | None = None  # without one the inputs are random


@dataclass(frozen=True)
class Comparison:
    name: str
    group: str
    shape: str
    timings: list[Timing]  # their errors are against the other checkout's first module
    compile_seconds: dict[str, list[float]]  # by side: from an empty cache and from a warm one, for all its layouts

    def ms(self, side: str) -> float:
        return min(timing.ms for timing in self.timings if timing.library == side)

    @property
    def ratio(self) -> float:
        """How many times faster this checkout is."""
        return self.ms(OTHER) / self.ms(THIS)


def compile_networks(names: Sequence[str], sides: Mapping[str, Checkout], folder: Path, algorithm: str) -> list[Case]:
    """Both sides get the one ONNX file, of this checkout's network."""
    cases, sources = [], digest(_NETWORK_SOURCES)[:16]
    for name in names:
        model, input_file = (folder / f"{name}-{sources}{suffix}" for suffix in (".onnx", ".npy"))
        if not (model.exists() and input_file.exists()):
            network, x = networks.build(name)
            networks.export(network, x, model)
            np.save(input_file, x.numpy())
        for checkout in sides.values():
            checkout.compile_model(name, {"model": digest([model]), "algorithm": algorithm}, model)
        cases.append(Case(name, "networks", "", {"planar": name}, network_limit("float32"), input_file))
    return cases


def compile_layers(
    layers: Sequence[Layer],
    gradients: Sequence[str | None],
    layouts: Sequence[str],
    sides: Mapping[str, Checkout],
    algorithm: str,
) -> list[Case]:
    """The gradient None is the layer itself."""
    cases = []
    jobs: dict[str, Job] = {}
    for layer in layers:
        operator, transposed = stated_fields(layer.operator), isinstance(layer.operator, TransposedConvolution)
        for gradient in gradients:
            suffix = f" {gradient}" if gradient else ""
            modules = {layout: f"{layer.shape}{suffix}, {layout}, {algorithm}" for layout in layouts}
            job = {"operator": operator, "transposed": transposed, "gradient": gradient, "algorithm": algorithm}
            jobs |= {name: job | {"layout": layout} for layout, name in modules.items()}
            cases.append(Case(layer.name + suffix, layer.group + suffix, layer.shape, modules, OPERATOR_LIMIT))
    for checkout in sides.values():
        checkout.compile_layers(jobs)
    return cases


def stated_fields(operator: Convolution) -> dict[str, object]:
    """Less those at their defaults, which an older checkout may lack."""
    values = ((own, getattr(operator, own.name)) for own in dataclasses.fields(operator))
    return {own.name: value for own, value in values if value != own.default}


def compare(case: Case, checkouts: Mapping[str, Checkout], settings: Settings) -> Comparison:
    sides = list(_sides(case, checkouts, settings.threads))
    errors = errors_of(sides, sides[0].call())
    for side, error in zip(sides, errors):
        if not error <= 2 * case.limit:  # each may be at the limit, on opposite sides of the truth
            raise VoxcError(
                f"{case.name}: {checkouts[side.library].root} ({side.variant}) differs from {checkouts[OTHER].root} "
                f"by {error:.1e}, over the limit of {2 * case.limit:.1e}, so nothing was timed"
            )
    seconds = {
        side: [sum(each) for each in zip(*map(checkout.compile_seconds, case.modules.values()))]
        for side, checkout in checkouts.items()
    }
    timings = time_in_turns(sides, errors, settings.rounds, _PAUSE)
    return Comparison(case.name, case.group, case.shape, timings, seconds)


def _sides(case: Case, checkouts: Mapping[str, Checkout], threads: int) -> Iterator[Side]:
    values: list[Array] = [np.load(case.input_file)] if case.input_file else []
    for layout, name in case.modules.items():
        for side in (OTHER, THIS):
            module = voxc_runtime.load(checkouts[side].module_file(name), threads)
            random = np.random.default_rng(1)
            values = values or [random.standard_normal(port.shape, np.float32) for port in module._inputs]
            yield voxc_side(module, _as_it_reads(module, values), layout, side)


def _as_it_reads(module: Module, values: Sequence[Array]) -> dict[str, Array]:
    """In each port's own layout, so that nothing is copied on the clock."""
    return {port.name: port.as_input(value) for port, value in zip(module._inputs, values, strict=True)}
