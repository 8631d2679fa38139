"""A checkpoint's tensors set against its architecture: their places, schemes and sizes. No weight is read."""
