"""Models, as people bring them, to a graph of operators."""
