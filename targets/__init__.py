"""Data only: one TOML for each target, and the C support sources."""
