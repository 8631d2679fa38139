"""Embeddings and rerank, in the shapes of OpenAI, Ollama and vLLM."""
