"""Schedules for processors with vector registers, from the facts in their target."""
