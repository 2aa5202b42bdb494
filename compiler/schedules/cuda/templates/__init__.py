"""The templates for NVIDIA GPUs."""
