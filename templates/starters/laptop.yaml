# A small model on a laptop's CPU
version: 1
name: laptop
provider:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  quantization: fp8
  max_seq_len: 4096
