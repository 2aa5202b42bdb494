"""Which template computes a kernel, by what the templates declare."""

import functools
from typing import get_args

from ..ir.kernel import Kernel
from ..ir.layers import Layer, Templated
from ..ir.operators import Convolution
from ..ir.sizes import typical
from ..target import CpuTarget, Device
from .backend import backend_of
from .template import Template

_PACKED_BYTE_CYCLES = 3  # by the estimates, this halves nnU-Net's packed weights for a fifteenth more time


@functools.lru_cache(maxsize=1024)
def choose(kernel: Templated, target: Device, algorithm: str) -> Template:
    """With its default knobs."""
    usual = typical(kernel)
    defaults = [template.default(usual, target) for template in _leading(kernel, target, algorithm)]
    fastest = min(defaults, key=lambda own: own.cycles(usual, target))
    return fastest.for_open_sizes(kernel, target) if fastest.fits_one_size(kernel) else fastest


def choose_lean(kernel: Templated, target: Device, algorithm: str) -> Template:
    """For one of several models in memory. A small volume's transformed weights can be 25 times the given ones."""
    fastest, usual = choose(kernel, target, algorithm), typical(kernel)
    if fastest.is_direct or not kernel.weights or not isinstance(target, CpuTarget):
        return fastest
    smaller = fastest.with_each_tile(usual, target)
    direct = [choose(kernel, target, "direct")] if worth_trying(kernel, target, "direct") else []
    return min(
        (each for each in (fastest, *direct, *smaller) if each.is_legal(usual, target)),
        key=lambda each: each.cycles(usual, target) + _PACKED_BYTE_CYCLES * each.packed_format(usual, target).bytes,
    )


def worth_trying(kernel: Templated, target: Device, algorithm: str = "auto") -> list[type[Template]]:
    allowed = (template for template in backend_of(target).TEMPLATES if template.is_direct or algorithm == "auto")
    usual = typical(kernel)
    return [own for own in allowed if not own.refusal(kernel, target) and own.suits(usual, target)]


def layers_of(target: Device) -> list[type]:
    """Those that it has a template for. The others are taken apart."""
    templates = backend_of(target).TEMPLATES
    return [layer for layer in get_args(Layer) if any(issubclass(layer, own.computes) for own in templates)]


def convolution_templates(target: Device) -> list[type[Template]]:
    """The passes ask these what a convolution may take on."""
    return [template for template in backend_of(target).TEMPLATES if issubclass(Convolution, template.computes)]


def gathers_statistics(kernel: Kernel, with_norm: Kernel, target: Device) -> bool:
    """Whether it can sum what it writes with no worse a template. The sums are float64, so the data must not be."""
    leading = _leading(kernel, target, "auto")
    return kernel.dtype != "float64" and not any(template.refusal(with_norm, target) for template in leading)


def contiguous_axes(kernel: Kernel, target: Device) -> dict[str, int]:
    """By argument, as the first template that has a wish would have them."""
    templates = (own for own in backend_of(target).TEMPLATES if isinstance(kernel.operator, own.computes))
    return next((wish for own in templates if (wish := own.layouts(typical(kernel), target)) is not None), {})


def _leading(kernel: Templated, target: Device, algorithm: str) -> list[type[Template]]:
    ranks = {own: own.precedence(typical(kernel), target) for own in worth_trying(kernel, target, algorithm)}
    return [template for template, rank in ranks.items() if rank == max(ranks.values())]
