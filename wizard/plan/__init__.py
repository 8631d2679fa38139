"""A plan, put into words and JSON."""
