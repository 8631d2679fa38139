version: 1
name: nodes
environment:
  python: null
  torch: auto
  packages: []
  type: venv
  installer: pip
provider:
  type: vllm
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
  tensor_parallel_size: 3
  pipeline_parallel_size: 2
  nnodes: 2
  node_rank: 0
  master_addr: node0.example
  master_port: 29501
  extra_args: --enforce-eager
server:
  host: 127.0.0.1
  port: 8321
  api_key: null
