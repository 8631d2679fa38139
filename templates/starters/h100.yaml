# Llama 3.1 8B on an 80 GB H100, for many users
version: 1
name: h100
provider:
  model: meta-llama/Llama-3.1-8B-Instruct
  quantization: fp8
  device: cuda
  max_seq_len: 8k
  max_batch_size: 48
