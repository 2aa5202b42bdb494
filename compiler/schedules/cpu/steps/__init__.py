"""What the templates for processors share."""
