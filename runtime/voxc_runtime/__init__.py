from ._errors import ArgumentError, VoxcError

__all__ = ["ArgumentError", "VoxcError"]
