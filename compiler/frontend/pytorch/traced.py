"""What tracing a module ends in. Importing this does not import PyTorch."""

from dataclasses import dataclass, field

import onnx

from ...ir.sizes import Requirement
from ..sizes.shapes import InputShapes, TypicalShapes


@dataclass(frozen=True)
class Traced:
    model: onnx.ModelProto
    open_shapes: InputShapes = field(default_factory=dict)  # of the inputs that have an open axis
    typical_shapes: TypicalShapes = field(default_factory=dict)
    requirements: tuple[Requirement, ...] = ()  # at other sizes, the module's code would not have made this model
