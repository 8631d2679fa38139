"""Triton source. The modules above launch it."""

# Triton warns that its default for this is about to change.
OPTIONS = {"enable_fp_fusion": True}
