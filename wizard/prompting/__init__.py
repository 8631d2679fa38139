"""Ways to ask a question, on a terminal or a pipe."""
