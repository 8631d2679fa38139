# Users have files like this one, so it must always open. Never edit it: add a file for a new version.
version: 1
name: local-llama-8b
environment:
  type: current
provider:
  type: reference
  model: meta-llama/Llama-3.1-8B-Instruct
  quantization:
    type: fp8
    format: e4m3
    granularity: block
  torch_seed: 0
  max_seq_len: 4096
  max_batch_size: 2
  device: cuda:1
  kv_cache_dtype: fp8
  revision: main
  speculation: auto
  draft_model: meta-llama/Llama-3.2-1B-Instruct
  threads: null
server:
  host: 127.0.0.1
  port: 8321
  api_key: ${env.LLAMA_API_KEY}
