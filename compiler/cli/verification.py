"""Holds a module's outputs against a reference."""

import math
from collections.abc import Mapping
from pathlib import Path

from voxc_runtime import Module, VoxcError
from voxc_runtime._toolchain import Array, format_shape, network_limit, relative_error, say

from .onnx_runtime import Session


def onnx_runtime_outputs(model: Path, module: Module, inputs: Mapping[str, Array]) -> dict[str, Array]:
    from ..frontend.onnx.file import read_model

    if model.suffix.lower() == ".toml":
        raise VoxcError(f"ONNX Runtime cannot run the operator file {model}; only an ONNX model can be verified")
    if model.is_dir():
        raise VoxcError(f"ONNX Runtime cannot run the folder {model}; only an ONNX model can be verified")
    read_model(model)  # it explains a bad file better than ONNX Runtime does
    session = Session(model, module.threads)
    ours = sorted(inputs), sorted(spec.name for spec in module.outputs)
    theirs = sorted(session.input_names), sorted(session.output_names)
    if ours != theirs:
        raise VoxcError(
            f"the module maps {ours[0]} to {ours[1]}, but {model} maps {theirs[0]} to {theirs[1]}; "
            "give the model that the module was compiled from"
        )
    return dict(zip(session.output_names, session.run(inputs)))


def compare(
    outputs: Mapping[str, Array], references: Mapping[str, Array], source: str, precision: str | None = None
) -> bool:
    """Prints a line for each output, and says whether all are within their limits."""
    matches = []
    for name, output in outputs.items():
        reference = references[name]
        limit = network_limit(output.dtype, precision)
        error = relative_error(output, reference)
        matches.append(error <= limit)
        if output.shape != reference.shape:
            finding = f"its shape is {format_shape(output.shape)}, and {format_shape(reference.shape)} in {source}"
        elif math.isinf(error):
            finding = f"it differs from {source} where one has a NaN or an infinity, or the reference is all zero"
        else:
            finding = f"error {error:.1e} against {source}, limit {limit:g}"
        say(f"{name}: {'ok' if matches[-1] else 'MISMATCH'}, {finding}")
    return all(matches)
