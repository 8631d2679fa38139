"""Constrained decoding: holds an answer to a JSON Schema or to tool calls, with llguidance."""
