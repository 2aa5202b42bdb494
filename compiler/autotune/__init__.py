"""AutoTVM's method: a search over templates and knobs, a cost model, measurement, and records."""
