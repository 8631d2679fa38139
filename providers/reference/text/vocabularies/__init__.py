"""Tokenizers for models that have no tokenizer.json."""
