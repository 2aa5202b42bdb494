"""What the templates for GPUs share."""
