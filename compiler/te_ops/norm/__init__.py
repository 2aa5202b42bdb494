"""Normalization: statistics, the terms that follow from them, and gradients."""
