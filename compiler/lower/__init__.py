"""From a graph to a program of compiled kernels."""
