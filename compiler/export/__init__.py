"""From a list of kernel calls to a module file."""
