"""ONNX Runtime, as a reference."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from voxc_runtime import VoxcError
from voxc_runtime._toolchain import Array


class Session:
    def __init__(self, model: Path, threads: int) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it otherwise sends usage data
        try:
            import onnxruntime
        except ImportError as error:
            raise VoxcError(f"ONNX Runtime is needed here ({error}); run 'pip install onnxruntime'") from error
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # it logs each error as well as raising it
        try:
            self._session = onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors have no narrower base
            raise VoxcError(f"ONNX Runtime cannot open {model}, so there is no reference: {error}") from error
        self._model = model
        self.input_names: list[str] = [port.name for port in self._session.get_inputs()]
        self.output_names: list[str] = [port.name for port in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str] | None = None) -> list[Array]:
        try:
            return list(self._session.run(outputs, inputs))
        except Exception as error:
            raise VoxcError(
                f"ONNX Runtime cannot run {self._model} on the module's inputs; "
                f"check that the module was compiled from this model: {error}"
            ) from error
