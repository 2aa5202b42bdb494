"""Refuses to open an axis that a file fixes, even with `assume_any_size`, where a node shows that it may be wrong.

An exporter may turn that axis's size into constants. So each node along the way must have a meaning at any size, and
no setting that looks as if it came from the size. That is no proof, which is why the user must vouch for the rest.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from voxc_runtime import ArgumentError

from ...ir.operators import Shape
from ...ir.sizes import Requirement, at_sizes
from ..onnx.conversion import Site, Value, is_constant, is_tensor, shape_of
from .forms import names_in

_SIZE_FREE = {"Concat", "Flatten", "GlobalAveragePool", "GlobalMaxPool", "ArgMax", "ArgMin"}
_SIZE_FREE |= {"ReduceMean", "ReduceMax", "ReduceMin"}  # a sum may be followed by a division by the count
_LARGEST_POOL = 3  # an adaptive pooling is exported as one whose kernel follows from the size


def check_traced(
    site: Site, results: Sequence[Value], requirements: Sequence[Requirement], traced: Mapping[str, int]
) -> None:
    """`requirements` are the node's own."""
    shapes = (shape_of(value) for value in site.inputs if traced and is_tensor(value))
    if not (names := {name for shape in shapes for size in shape for name in names_in(size)} & traced.keys()):
        return
    must_match = any(each.kind == "zero" and names & names_in(each.size) for each in requirements)
    matches_constant = must_match and any(map(is_constant, site.inputs))
    if matches_constant or not _is_sound(site, [shape_of(value) for value in results if is_tensor(value)], traced):
        fixed = " and ".join(f"'{name}' at {traced[name]}" for name in sorted(names))
        raise ArgumentError(
            f"the model fixes {fixed}, and {site.operator} node '{site.name}' may have been made for that size; "
            "keep that size, or export the model with that axis dynamic"
        )


def _is_sound(site: Site, results: Sequence[Shape], traced: Mapping[str, int]) -> bool:
    def opened(shape: Shape) -> Counter[int]:
        return Counter(size for size in shape if not names_in(size).isdisjoint(traced))

    inputs = [shape_of(value) for value in site.inputs if is_tensor(value)]
    if site.operator in _SIZE_FREE or any(value in site.emitter.size_arrays for value in site.inputs[1:]):
        return True
    if all(opened(shape) in filter(None, map(opened, inputs)) for shape in results):
        return True
    pads, result = site.attributes.get("pads", ()), results[0]
    is_even: bool = pads[: len(pads) // 2] == pads[len(pads) // 2 :]  # uneven ones are chosen for a size
    match site.operator:
        case "Conv" | "ConvTranspose":
            return is_even
        case "MaxPool" | "AveragePool":
            is_global = 1 in at_sizes(list(opened(result[2:])), traced)
            return is_even and not is_global and max(site.attributes["kernel_shape"]) <= _LARGEST_POOL
        case "Resize" | "Upsample":
            return site.input(3) is None
        case "Reshape":  # into features or groups, with the batch kept
            return len(result) <= 3 and result[0] == inputs[0][0] and site.setting(1, "shape")[-1] == -1
    return False
