"""GGUF files, read without torch and never changed."""
