"""From nothing to a fast local language model. docs/python.md names the public API."""

__version__ = "0.1.0"
