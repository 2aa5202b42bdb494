"""A MONAI bundle, whose configuration is read as data."""
