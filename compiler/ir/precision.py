"""The numbers that a product multiplies and adds, apart from those that its tensors store."""

from dataclasses import dataclass

HALVES = ("float16", "bfloat16")
PRECISIONS = ("float32", *HALVES)  # those that a user may ask for


@dataclass(frozen=True)
class Precision:
    """Each factor is rounded to `parts` numbers of the dtype `operand`, whose sum stands for it."""

    operand: str
    accumulator: str = "float32"
    parts: int = 1

    @property
    def products(self) -> int:
        """For each multiplication. That of the two low parts is too small to count."""
        return self.parts * (self.parts + 1) // 2


# Float32's range, and 16 of its 24 bits: enough for the limits that float32 has.
SPLIT_BFLOAT16 = Precision("bfloat16", parts=2)
