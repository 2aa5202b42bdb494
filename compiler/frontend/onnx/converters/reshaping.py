"""Converters for the operators that only give a tensor another shape, or take it apart."""

import math

from tvm import relax

from ..conversion import Converter, Site, Value, axis_of, shape_of
from ..refusals import Refusal
from .indexing import pieces


def fixed(setting: str) -> Converter:
    """Leaves a node to TVM once its second input, on which the output's shape depends, is known to be constant."""

    def convert(site: Site) -> None:
        site.setting(1, setting)

    return convert


def split(site: Site) -> list[Value]:
    x, count = site.input(0), len(site.used)
    axis = axis_of(site.attributes.get("axis", 0), x)
    size = shape_of(x)[axis]
    most = math.ceil(size / site.attributes.get("num_outputs", count))
    sizes = site.setting(1, "split") or [min(most, max(size - most * number, 0)) for number in range(count)]
    return pieces(site, x, axis, sizes)


def space_to_depth(site: Site) -> Value:
    x, block, mode = site.input(0), site.attributes["blocksize"], site.text("mode", "DCR")
    if mode not in ("DCR", "CRD"):
        raise Refusal(f"has the unknown mode '{mode}'; use DCR or CRD")
    samples, channels, height, width = shape_of(x)
    blocks = site.reshape(x, (samples, channels, height // block, block, width // block, block))
    moved = relax.op.permute_dims(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return relax.op.reshape(moved, (samples, channels * block * block, height // block, width // block))


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("Reshape", "Expand", "Tile"), fixed("sizes")),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), fixed("axes")),
    "Split": split,
    "SpaceToDepth": space_to_depth,
}
