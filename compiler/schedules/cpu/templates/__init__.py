"""The templates for processors."""
