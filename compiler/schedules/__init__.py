"""Templates: tensor expressions with knobs and a schedule."""
