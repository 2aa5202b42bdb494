"""Imports a model with open sizes: once to learn which sizes it takes, and once more with its names in those forms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from ...ir.graph import Tensor
from ...ir.sizes import OpenSizes, Requirement
from ..onnx.importer import Importer
from ..onnx.input_shapes import Inputs
from .plan import Plan
from .refusals import NeedsFixedSize
from .shapes import usual_sizes


@dataclass(frozen=True)
class Imported:
    importer: Importer
    module: Any
    sizes: OpenSizes


def import_relax(
    model: onnx.ModelProto, declared: Inputs, given: Mapping[str, int], requirements: Sequence[Requirement]
) -> Imported:
    """`given` has the typical sizes that the user chose."""

    def importer_for(plan: Plan) -> Importer:
        inputs = {name: Tensor(shape, declared.dtypes[name]) for name, shape in plan.shapes.items()}
        return Importer(model, inputs, declared.traced)

    typical = usual_sizes(declared.shapes) | declared.traced | dict(given)
    plan = Plan(declared.shapes, typical, frozenset(given), declared.chosen).requiring(requirements)
    module, importer = None, importer_for(plan)
    while module is None:
        try:
            module = importer.to_relax()
        except NeedsFixedSize:  # the nodes before it may have fixed that size, or shown a form that the node takes
            if (better := plan.learnt(importer.emitter.requirements, importer.element_counts)).shapes == plan.shapes:
                raise
            plan, importer = better, importer_for(better)
    if (better := plan.learnt(importer.emitter.requirements, importer.element_counts)).shapes != plan.shapes:
        plan, importer = better, importer_for(better)
        module = importer.to_relax()
    return Imported(importer, module, plan.sizes(importer.emitter.requirements))
