"""Refusals of what would compile if a size were fixed. The import and `torch.compile` tell them by their type."""

from ..onnx.refusals import Limitation, Refusal, Unsupported

IN_A_FILE = "give that axis of the model's input a number with --input-shape"
IN_A_MODULE = "give a number for that axis in input_shapes"


class NeedsFixedSize(Unsupported):
    """A model cannot take a size that is open. `reason` is the message without its remedy."""

    def __init__(self, reason: str, remedy: str = IN_A_MODULE) -> None:
        super().__init__(f"{reason}; {remedy}", Limitation.OPEN_SIZE)
        self.reason = reason


class OpenSizeRefusal(Refusal):
    """A node cannot take a size that is open. The message has no remedy."""

    def of(self, label: str) -> NeedsFixedSize:
        return NeedsFixedSize(f"{label} {self}", IN_A_FILE)
