"""The operators of `voxc.ops`, each as a small graph."""
