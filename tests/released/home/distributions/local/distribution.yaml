version: 1
name: local
environment:
  type: current
provider:
  type: reference
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization:
    type: fp8
    format: e4m3
    granularity: block
  torch_seed: 7
  max_seq_len: 2048
  max_batch_size: 2
  device: auto
  kv_cache_dtype: fp8
  revision: null
  adapter: null
  trust_remote_code: false
  speculation: auto
  draft_model: null
  threads: 1
  tensor_parallel_size: 1
server:
  host: 127.0.0.1
  port: 9000
  api_key: ${env.MY_KEY}
  allowed_hosts:
  - box.example
