"""Checks and timings for NVIDIA GPUs."""
