# Models that have short names, and that can be planned offline. `config` holds the sizes from each config.json.
# A name matches whatever its case and punctuation, with or without "Meta-" in front.
# `aliases` are Ollama's names. One without a size is the model that Ollama calls `:latest`.
# `copies` are the publisher's own quantized ones. `gguf` is a copy at about 4 bits, whoever published it.
# The wizard lists the models in this order, smallest first. It recommends the largest of those marked `may_be_default`
# that runs comfortably. They need no login, and the ones that suit a CPU answer without reasoning first.
# For a coding agent it chooses among those marked `for_agents`, which call tools.
- id: HuggingFaceTB/SmolLM2-135M-Instruct
  aliases: ["smollm2:135m"]
  good_for: trying things out
  may_be_default: true
  config: &smollm2
    {model_type: llama, vocab_size: 49152, max_position_embeddings: 8192, tie_word_embeddings: true,
     hidden_size: 576, intermediate_size: 1536, num_hidden_layers: 30, num_attention_heads: 9, num_key_value_heads: 3}
- id: ibm-granite/granite-4.0-350m
  aliases: ["granite4:350m"]
  good_for: simple tool calls
  for_agents: true
  config:
    {model_type: granitemoehybrid, vocab_size: 100352, max_position_embeddings: 32768, tie_word_embeddings: true,
     hidden_size: 1024, intermediate_size: 2048, shared_intermediate_size: 2048, num_hidden_layers: 28,
     num_attention_heads: 16, num_key_value_heads: 4, num_local_experts: 0, position_embedding_type: rope,
     layer_types: [&a attention, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a,
                   *a, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a]}
- id: HuggingFaceTB/SmolLM2-360M-Instruct
  aliases: ["smollm2:360m"]
  good_for: simple chat
  may_be_default: true
  config:
    {<<: *smollm2,
     hidden_size: 960, intermediate_size: 2560, num_hidden_layers: 32, num_attention_heads: 15, num_key_value_heads: 5}
- id: google/gemma-3-1b-it
  aliases: ["gemma3:1b"]
  good_for: simple chat
  gated: true
  config:
    {model_type: gemma3_text, vocab_size: 262144, max_position_embeddings: 32768, tie_word_embeddings: true,
     head_dim: 256, sliding_window: 512,
     hidden_size: 1152, intermediate_size: 6912, num_hidden_layers: 26, num_attention_heads: 4, num_key_value_heads: 1}
- id: meta-llama/Llama-3.2-1B-Instruct
  aliases: ["llama3.2:1b"]
  good_for: simple chat
  gated: true
  config: &llama-1b
    {model_type: llama, vocab_size: 128256, max_position_embeddings: 131072, tie_word_embeddings: true,
     hidden_size: 2048, intermediate_size: 8192, num_hidden_layers: 16, num_attention_heads: 32, num_key_value_heads: 8}
- id: ibm-granite/granite-3.1-1b-a400m-instruct
  aliases: ["granite3.1-moe:1b"]
  good_for: fast, simple chat
  config:
    {model_type: granitemoe, vocab_size: 49155, max_position_embeddings: 131072, tie_word_embeddings: true,
     hidden_size: 1024, intermediate_size: 512, num_hidden_layers: 24, num_attention_heads: 16, num_key_value_heads: 8,
     num_local_experts: 32, num_experts_per_tok: 8}
- id: HuggingFaceTB/SmolLM2-1.7B-Instruct
  aliases: ["smollm2:1.7b", smollm2]
  good_for: chat, summaries
  may_be_default: true
  config:
    {<<: *smollm2, hidden_size: 2048, intermediate_size: 8192, num_hidden_layers: 24, num_attention_heads: 32,
     num_key_value_heads: 32}
- id: HuggingFaceTB/SmolLM3-3B
  good_for: reasoning, tools
  config:
    {model_type: smollm3, vocab_size: 128256, max_position_embeddings: 65536, tie_word_embeddings: true,
     hidden_size: 2048, intermediate_size: 11008, num_hidden_layers: 36, num_attention_heads: 16,
     num_key_value_heads: 4}
- id: meta-llama/Llama-3.2-3B-Instruct
  aliases: ["llama3.2:3b", llama3.2]
  good_for: chat, tools
  gated: true
  config: &llama-3b
    {<<: *llama-1b, hidden_size: 3072, intermediate_size: 8192, num_hidden_layers: 28, num_attention_heads: 24}
- id: Qwen/Qwen3-4B-Instruct-2507
  aliases: ["qwen3:4b"]
  good_for: chat, tools
  may_be_default: true
  for_agents: true
  config: &qwen3-4b
    {model_type: qwen3, vocab_size: 151936, max_position_embeddings: 262144, tie_word_embeddings: true, head_dim: 128,
     hidden_size: 2560, intermediate_size: 9728, num_hidden_layers: 36, num_attention_heads: 32, num_key_value_heads: 8}
- id: Qwen/Qwen3.5-4B
  aliases: ["qwen3.5:4b"]
  good_for: reasoning, tools
  gguf: unsloth/Qwen3.5-4B-GGUF:Q4_K_M
  for_agents: true
  config:
    model_type: qwen3_5
    tie_word_embeddings: true
    text_config: &qwen35-4b
      {model_type: qwen3_5_text, vocab_size: 248320, max_position_embeddings: 262144, tie_word_embeddings: true,
       hidden_size: 2560, intermediate_size: 9216, num_hidden_layers: 32, num_attention_heads: 16,
       num_key_value_heads: 4, head_dim: 256, full_attention_interval: 4, linear_conv_kernel_dim: 4,
       linear_num_key_heads: 16, linear_num_value_heads: 32, linear_key_head_dim: 128, linear_value_head_dim: 128}
- id: mistralai/Mistral-7B-Instruct-v0.3
  aliases: ["mistral:7b", mistral]
  good_for: chat, tools
  gguf: bartowski/Mistral-7B-Instruct-v0.3-GGUF:Q4_K_M
  config:
    {model_type: mistral, vocab_size: 32768, max_position_embeddings: 32768, tie_word_embeddings: false,
     hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, num_attention_heads: 32,
     num_key_value_heads: 8, sliding_window: null}
- id: google/gemma-4-E4B-it
  aliases: ["gemma4:e4b", gemma4]
  good_for: chat, reasoning, tools
  gguf: unsloth/gemma-4-E4B-it-GGUF:Q4_K_M
  config:
    model_type: gemma4
    text_config: &gemma4-e4b
      {model_type: gemma4_text, vocab_size: 262144, max_position_embeddings: 131072, tie_word_embeddings: true,
       hidden_size: 2560, intermediate_size: 10240, num_hidden_layers: 42, num_attention_heads: 8,
       num_key_value_heads: 2, head_dim: 256, global_head_dim: 512, sliding_window: 512, num_kv_shared_layers: 18,
       hidden_size_per_layer_input: 256}
- id: Qwen/Qwen2.5-Coder-7B-Instruct
  aliases: ["qwen2.5-coder:7b", qwen2.5-coder]
  good_for: code, completion
  gguf: Qwen/Qwen2.5-Coder-7B-Instruct-GGUF:Q4_K_M
  config:
    {model_type: qwen2, vocab_size: 152064, max_position_embeddings: 32768, tie_word_embeddings: false,
     hidden_size: 3584, intermediate_size: 18944, num_hidden_layers: 28, num_attention_heads: 28,
     num_key_value_heads: 4}
- id: meta-llama/Llama-3.1-8B-Instruct
  aliases: ["llama3.1:8b", llama3.1]
  good_for: chat, tools
  gated: true
  gguf: bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M
  config: &llama-8b
    {<<: *llama-1b, tie_word_embeddings: false, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32}
- id: Qwen/Qwen3-8B
  aliases: ["qwen3:8b", qwen3]
  good_for: reasoning, tools
  copies: [Qwen/Qwen3-8B-FP8, Qwen/Qwen3-8B-AWQ]
  gguf: Qwen/Qwen3-8B-GGUF:Q4_K_M
  config: &qwen3-8b
    {<<: *qwen3-4b, max_position_embeddings: 40960, tie_word_embeddings: false,
     hidden_size: 4096, intermediate_size: 12288}
- id: Qwen/Qwen3.5-9B
  aliases: ["qwen3.5:9b", qwen3.5]
  good_for: reasoning, code, tools
  may_be_default: true
  gguf: unsloth/Qwen3.5-9B-GGUF:Q4_K_M
  for_agents: true
  config:
    model_type: qwen3_5
    text_config: &qwen35-9b {<<: *qwen35-4b, tie_word_embeddings: false, hidden_size: 4096, intermediate_size: 12288}
- id: microsoft/phi-4
  aliases: ["phi4:14b", phi4]
  good_for: maths, code
  gguf: unsloth/phi-4-GGUF:Q4_K_M
  config:
    {model_type: phi3, vocab_size: 100352, max_position_embeddings: 16384, tie_word_embeddings: false,
     hidden_size: 5120, intermediate_size: 17920, num_hidden_layers: 40, num_attention_heads: 40,
     num_key_value_heads: 10}
- id: Qwen/Qwen3-14B
  aliases: ["qwen3:14b"]
  good_for: reasoning, tools
  copies: [Qwen/Qwen3-14B-FP8, Qwen/Qwen3-14B-AWQ]
  gguf: Qwen/Qwen3-14B-GGUF:Q4_K_M
  config: {<<: *qwen3-8b, hidden_size: 5120, intermediate_size: 17408, num_hidden_layers: 40, num_attention_heads: 40}
- id: openai/gpt-oss-20b
  aliases: ["gpt-oss:20b", gpt-oss]
  good_for: fast reasoning, tools
  config: &gpt-oss
    {model_type: gpt_oss, vocab_size: 201088, max_position_embeddings: 131072, tie_word_embeddings: false,
     hidden_size: 2880, intermediate_size: 2880, num_hidden_layers: 24, num_attention_heads: 64, num_key_value_heads: 8,
     head_dim: 64, sliding_window: 128, num_local_experts: 32, num_experts_per_tok: 4,
     quantization_config: {quant_method: mxfp4}}
- id: google/gemma-4-26B-A4B-it
  aliases: ["gemma4:26b"]
  good_for: fast reasoning, tools
  gguf: unsloth/gemma-4-26B-A4B-it-GGUF:Q4_K_M
  config:
    model_type: gemma4
    text_config:
      {<<: &gemma4-large
         {<<: *gemma4-e4b, max_position_embeddings: 262144, sliding_window: 1024, attention_k_eq_v: true,
          num_kv_shared_layers: 0, hidden_size_per_layer_input: 0},
       hidden_size: 2816, intermediate_size: 2112, num_hidden_layers: 30, num_attention_heads: 16,
       num_key_value_heads: 8, num_global_key_value_heads: 2,
       enable_moe_block: true, num_experts: 128, top_k_experts: 8, moe_intermediate_size: 704}
- id: Qwen/Qwen3.5-27B
  aliases: ["qwen3.5:27b"]
  good_for: reasoning, code, tools
  gguf: unsloth/Qwen3.5-27B-GGUF:Q4_K_M
  config: &qwen35-27b
    model_type: qwen3_5
    text_config:
      {<<: *qwen35-9b, hidden_size: 5120, intermediate_size: 17408, num_hidden_layers: 64, num_attention_heads: 24,
       linear_num_value_heads: 48}
- id: Qwen/Qwen3.6-27B
  aliases: ["qwen3.6:27b"]
  good_for: reasoning, code, tools
  gguf: unsloth/Qwen3.6-27B-GGUF:Q4_K_M
  config: *qwen35-27b
- id: Qwen/Qwen3.8-27B
  aliases: ["qwen3.8:27b"]
  good_for: reasoning, code, tools
  copies: [Qwen/Qwen3.8-27B-FP8]
  may_be_default: true
  gguf: ggml-org/Qwen3.8-27B-GGUF:Q4_K_M
  for_agents: true
  config: *qwen35-27b
- id: Qwen/Qwen3-30B-A3B
  aliases: ["qwen3:30b-a3b"]
  good_for: fast reasoning, tools
  copies: [Qwen/Qwen3-30B-A3B-FP8]
  gguf: Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M
  config:
    {<<: *qwen3-8b, model_type: qwen3_moe, hidden_size: 2048, intermediate_size: 6144, num_hidden_layers: 48,
     num_key_value_heads: 4, num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768}
- id: google/gemma-4-31B-it
  aliases: ["gemma4:31b"]
  good_for: reasoning, code, tools
  gguf: unsloth/gemma-4-31B-it-GGUF:Q4_K_M
  config:
    model_type: gemma4
    text_config:
      {<<: *gemma4-large, hidden_size: 5376, intermediate_size: 21504, num_hidden_layers: 60, num_attention_heads: 32,
       num_key_value_heads: 16, num_global_key_value_heads: 4}
- id: Qwen/Qwen3-32B
  aliases: ["qwen3:32b"]
  good_for: reasoning, tools
  copies: [Qwen/Qwen3-32B-FP8, Qwen/Qwen3-32B-AWQ]
  gguf: Qwen/Qwen3-32B-GGUF:Q4_K_M
  config: {<<: *qwen3-8b, hidden_size: 5120, intermediate_size: 25600, num_hidden_layers: 64, num_attention_heads: 64}
- id: Qwen/Qwen3.5-35B-A3B
  aliases: ["qwen3.5:35b"]
  good_for: fast reasoning, code, tools
  copies: [Qwen/Qwen3.5-35B-A3B-FP8, Qwen/Qwen3.5-35B-A3B-GPTQ-Int4]
  gguf: unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M
  config: &qwen35-35b
    model_type: qwen3_5_moe
    text_config: &qwen35-35b-text
      {<<: *qwen35-9b, model_type: qwen3_5_moe_text, hidden_size: 2048, num_hidden_layers: 40, num_key_value_heads: 2,
       num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 512, shared_expert_intermediate_size: 512}
- id: Qwen/Qwen3.6-35B-A3B
  aliases: ["qwen3.6:35b"]
  good_for: fast reasoning, code, tools
  copies: [Qwen/Qwen3.6-35B-A3B-FP8]
  gguf: unsloth/Qwen3.6-35B-A3B-GGUF:Q4_K_M
  config: *qwen35-35b
- id: meta-llama/Llama-3.1-70B-Instruct
  aliases: ["llama3.1:70b"]
  good_for: chat, tools
  gated: true
  gguf: bartowski/Meta-Llama-3.1-70B-Instruct-GGUF:Q4_K_M
  config: &llama-70b
    {<<: *llama-8b, hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80, num_attention_heads: 64}
- id: meta-llama/Llama-3.3-70B-Instruct
  aliases: ["llama3.3:70b", llama3.3]
  good_for: chat, tools
  gated: true
  gguf: bartowski/Llama-3.3-70B-Instruct-GGUF:Q4_K_M
  config: *llama-70b
- id: openai/gpt-oss-120b
  aliases: ["gpt-oss:120b"]
  good_for: fast reasoning, tools
  config: {<<: *gpt-oss, num_hidden_layers: 36, num_local_experts: 128}
- id: Qwen/Qwen3.5-122B-A10B
  aliases: ["qwen3.5:122b"]
  good_for: reasoning, code, tools
  copies: [Qwen/Qwen3.5-122B-A10B-FP8]
  gguf: unsloth/Qwen3.5-122B-A10B-GGUF:Q4_K_M
  config:
    model_type: qwen3_5_moe
    text_config:
      {<<: *qwen35-35b-text, hidden_size: 3072, num_hidden_layers: 48, num_attention_heads: 32,
       linear_num_value_heads: 64, moe_intermediate_size: 1024, shared_expert_intermediate_size: 1024}
- id: meta-llama/Llama-3.1-405B-Instruct
  aliases: ["llama3.1:405b"]
  good_for: chat, tools
  gated: true
  config: &llama-405b
    {<<: *llama-8b, hidden_size: 16384, intermediate_size: 53248, num_hidden_layers: 126, num_attention_heads: 128}

- id: EleutherAI/pythia-160m
  chat: false
  stored: fp16
  config:
    {model_type: gpt_neox, vocab_size: 50304, max_position_embeddings: 2048, tie_word_embeddings: false,
     hidden_size: 768, intermediate_size: 3072, num_hidden_layers: 12, num_attention_heads: 12}
- {id: meta-llama/Llama-3.2-1B, chat: false, gated: true, config: *llama-1b}
- {id: meta-llama/Llama-3.2-3B, chat: false, gated: true, config: *llama-3b}
- {id: meta-llama/Llama-3.1-8B, chat: false, gated: true, config: *llama-8b}
- {id: meta-llama/Llama-3.1-70B, chat: false, gated: true, config: *llama-70b}
- {id: meta-llama/Llama-3.1-405B, chat: false, gated: true, config: *llama-405b}
