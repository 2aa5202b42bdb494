"""The words for a failure inside TVM."""

REMEDY = "change or remove that part of the model, and export it again"


def cause(error: Exception) -> str:
    """One line of an exception, without TVM's backtrace or its printed expressions."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ")[:300] if lines else type(error).__name__
