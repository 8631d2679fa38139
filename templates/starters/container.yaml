# A small model in a container, behind the key in LLAMA_API_KEY
version: 1
name: container
environment: docker
provider:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  quantization: fp8
  max_seq_len: 4096
  max_batch_size: 4
server:
  api_key: ${env.LLAMA_API_KEY}
