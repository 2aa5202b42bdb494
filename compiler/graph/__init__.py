"""The graph, and the passes that turn its operators into kernels."""
