"""voxc: a tensor compiler for 3D networks. Its public names are `compile`, `ops` and `VoxcError`."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from voxc_runtime import Module, VoxcError

from . import ops, pipeline

if TYPE_CHECKING:
    import onnx

__all__ = ["VoxcError", "compile", "ops"]


def compile(
    model: "str | os.PathLike[str] | onnx.ModelProto",
    target: str | os.PathLike[str] = "host",
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    records: str | os.PathLike[str] | None = None,
    *,
    algorithm: str = "auto",
    dump: str | os.PathLike[str] | None = None,
    cc: str | None = None,
) -> Module:
    """Compile an ONNX model into a module that can be called, or saved.

    Args:
        model: A path, or a loaded model.
        target: "host", a name that `voxc targets` lists, or the path of a target's TOML.
        input_shapes: By input name, for dimensions that the model leaves open.
        records: "none" ignores all tuning records.
        algorithm: "direct" avoids Winograd, which spreads a NaN over its tile.
        dump: A folder that gets each stage of the compiler's work.
        cc: The C compiler that links the module.
    """
    return pipeline.compile_model(model, target, input_shapes, records, algorithm=algorithm, dump=dump, cc=cc)
