"""`llama quantize`, and the measure of what quantization costs in accuracy."""
