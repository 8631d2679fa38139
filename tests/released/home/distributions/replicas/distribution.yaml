version: 1
name: replicas
environment:
  type: current
provider:
  type: ray
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization:
    type: auto
  torch_seed: null
  max_seq_len: null
  max_batch_size: 1
  device: auto
  kv_cache_dtype: auto
  revision: null
  adapter: null
  trust_remote_code: false
  speculation: auto
  draft_model: null
  threads: null
  tensor_parallel_size: 1
  replicas: 2
  max_replicas: 3
  gpus_per_replica: null
  address: null
server:
  host: 127.0.0.1
  port: 8321
  api_key: null
