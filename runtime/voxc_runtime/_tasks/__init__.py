"""Several models as one job: the stages, and the steps between them."""
