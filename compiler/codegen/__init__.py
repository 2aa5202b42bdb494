"""From a scheduled function to object code or CUDA source."""
