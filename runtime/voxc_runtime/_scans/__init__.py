"""Sliding windows over a scan."""
