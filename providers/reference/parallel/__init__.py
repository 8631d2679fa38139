"""Tensor parallelism: one model, split over several processes that each run a slice of every layer."""
