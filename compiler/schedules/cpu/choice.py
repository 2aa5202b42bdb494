"""Which template computes a kernel, with its default knobs."""

import functools

from ...target import Target
from ...te_ops.kernel import Kernel
from ...te_ops.operators import Convolution, Pooling
from .depthwise import Depthwise
from .direct import Direct
from .elementwise import Map
from .planar import Planar
from .pooling import Pool
from .statistics import Statistics
from .template import Template, lanes_of
from .winograd import Winograd

# Below this a layer is a stem. It sees raw intensities, whose large mean Winograd would amplify.
_WINOGRAD_CHANNELS = 8


TEMPLATES: tuple[type[Template], ...] = (Winograd, Direct, Depthwise, Planar, Pool, Map, Statistics)


@functools.lru_cache(maxsize=1024)
def choose(kernel: Kernel, target: Target, algorithm: str) -> Template:
    if isinstance(kernel.operator, Pooling):
        return Pool.default(kernel, target)
    if not isinstance(kernel.operator, Convolution):
        return (Map if kernel.result else Statistics).default(kernel, target)
    convolution, lanes = kernel.operator, lanes_of(kernel, target)
    if _is_narrow(kernel, target):
        return Planar.default(kernel, target)
    if convolution.groups > 1 and convolution.group_filters < lanes and convolution.group_channels <= lanes:
        return Depthwise.default(kernel, target)
    candidates: list[Direct | Winograd] = [Direct.default(kernel, target)]
    if (
        algorithm == "auto"
        and convolution.group_channels >= _WINOGRAD_CHANNELS
        and not Winograd.refusal(kernel, target)
    ):
        candidates.append(Winograd.default(kernel, target))
    return min(candidates, key=lambda template: template.cycles(kernel, target))


def worth_trying(kernel: Kernel, target: Target, algorithm: str) -> list[type[Template]]:
    """The templates that can compute the kernel and that might be the fastest."""
    templates = [template for template in TEMPLATES if not template.refusal(kernel, target)]
    if not isinstance(convolution := kernel.operator, Convolution):
        return templates
    assert kernel.source and kernel.result
    lanes = lanes_of(kernel, target)
    suits = {
        Winograd: algorithm == "auto" and convolution.group_channels >= _WINOGRAD_CHANNELS,
        Depthwise: convolution.groups > 1 and convolution.group_channels <= lanes,
        Planar: not kernel.source.is_channels_last and not kernel.result.is_channels_last,
    }
    return [template for template in templates if suits.get(template, True)]


def gathers_statistics(kernel: Kernel, target: Target) -> bool:
    """Whether the kernel's template can sum what it writes."""
    return isinstance(kernel.operator, Convolution) and not _is_narrow(kernel, target)


def _is_narrow(kernel: Kernel, target: Target) -> bool:
    assert kernel.source and kernel.result
    is_planar = not kernel.source.is_channels_last and not kernel.result.is_channels_last
    return is_planar and bool(kernel.operator.group_filters < lanes_of(kernel, target))
