"""Steps for kernels that are written out as one thread's statements, so that a warp's lanes can work together."""
