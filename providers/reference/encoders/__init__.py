"""Embedding and rerank models, which transformers runs."""
