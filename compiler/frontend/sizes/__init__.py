"""Sizes that stay open until a call: their names, their arithmetic, and which values a model takes."""
