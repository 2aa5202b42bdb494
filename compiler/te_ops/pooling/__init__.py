"""Pooling and other sliding windows, and their gradients."""
