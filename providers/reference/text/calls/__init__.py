"""How model families write tool calls, and how to read them back."""
