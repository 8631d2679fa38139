# Llama 3.1 8B on a 24 GB card, for a few users
version: 1
name: gpu-24gb
provider:
  model: meta-llama/Llama-3.1-8B-Instruct
  quantization: fp8
  device: cuda
  max_seq_len: 16k
  max_batch_size: 4
