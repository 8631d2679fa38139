"""Runs llama-wizard beside its peers: `python -m benchmarks.compare`."""
