"""Data only: the tuning records that ship."""
