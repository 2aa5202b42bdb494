"""The errors that a user can cause."""


class VoxcError(Exception):
    """An expected failure. Its message names the cause and the remedy."""


class ArgumentError(VoxcError, ValueError):
    """A bad argument."""


class IndexOutOfRange(ArgumentError, IndexError):
    """An index that a network took from its data."""
