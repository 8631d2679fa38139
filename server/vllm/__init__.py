"""The tokenizing routes that vLLM's clients use."""
