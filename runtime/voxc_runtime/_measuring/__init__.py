"""The errors and times of kernels."""
