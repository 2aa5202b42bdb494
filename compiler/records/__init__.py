"""Tuning records: their file, and which of them a kernel takes."""
