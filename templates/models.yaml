# Models that have short names, and that can be planned offline. `config` holds the sizes from each config.json.
# A name matches whatever its case and punctuation, with or without "Meta-" in front.
# The wizard lists the chat models in this order, and recommends one of those that are not gated.
- id: HuggingFaceTB/SmolLM2-135M-Instruct
  aliases: ["smollm2:135m"]
  config: &smollm2
    {model_type: llama, vocab_size: 49152, max_position_embeddings: 8192, tie_word_embeddings: true,
     hidden_size: 576, intermediate_size: 1536, num_hidden_layers: 30, num_attention_heads: 9, num_key_value_heads: 3}
- id: HuggingFaceTB/SmolLM2-360M-Instruct
  aliases: ["smollm2:360m"]
  config:
    {<<: *smollm2,
     hidden_size: 960, intermediate_size: 2560, num_hidden_layers: 32, num_attention_heads: 15, num_key_value_heads: 5}
- id: google/gemma-3-1b-it
  aliases: ["gemma3:1b"]
  gated: true
  config:
    {model_type: gemma3_text, vocab_size: 262144, max_position_embeddings: 32768, tie_word_embeddings: true,
     head_dim: 256, sliding_window: 512,
     hidden_size: 1152, intermediate_size: 6912, num_hidden_layers: 26, num_attention_heads: 4, num_key_value_heads: 1}
- id: meta-llama/Llama-3.2-1B-Instruct
  aliases: ["llama3.2:1b"]
  gated: true
  config: &llama-1b
    {model_type: llama, vocab_size: 128256, max_position_embeddings: 131072, tie_word_embeddings: true,
     hidden_size: 2048, intermediate_size: 8192, num_hidden_layers: 16, num_attention_heads: 32, num_key_value_heads: 8}
- id: HuggingFaceTB/SmolLM2-1.7B-Instruct
  aliases: ["smollm2:1.7b", smollm2]
  config:
    {<<: *smollm2, hidden_size: 2048, intermediate_size: 8192, num_hidden_layers: 24, num_attention_heads: 32,
     num_key_value_heads: 32}
- id: meta-llama/Llama-3.2-3B-Instruct
  aliases: ["llama3.2:3b"]
  gated: true
  config: &llama-3b
    {<<: *llama-1b, hidden_size: 3072, intermediate_size: 8192, num_hidden_layers: 28, num_attention_heads: 24}
- id: Qwen/Qwen3-4B-Instruct-2507
  aliases: ["qwen3:4b"]
  config: &qwen3-4b
    {model_type: qwen3, vocab_size: 151936, max_position_embeddings: 262144, tie_word_embeddings: true, head_dim: 128,
     hidden_size: 2560, intermediate_size: 9728, num_hidden_layers: 36, num_attention_heads: 32, num_key_value_heads: 8}
- id: meta-llama/Llama-3.1-8B-Instruct
  aliases: ["llama3.1:8b"]
  gated: true
  config: &llama-8b
    {<<: *llama-1b, tie_word_embeddings: false, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32}
- id: Qwen/Qwen3-8B
  aliases: ["qwen3:8b"]
  config: &qwen3-8b
    {<<: *qwen3-4b, max_position_embeddings: 40960, tie_word_embeddings: false,
     hidden_size: 4096, intermediate_size: 12288}
- id: microsoft/phi-4
  aliases: ["phi4:14b"]
  config:
    {model_type: phi3, vocab_size: 100352, max_position_embeddings: 16384, tie_word_embeddings: false,
     hidden_size: 5120, intermediate_size: 17920, num_hidden_layers: 40, num_attention_heads: 40,
     num_key_value_heads: 10}
- id: Qwen/Qwen3-14B
  aliases: ["qwen3:14b"]
  config: {<<: *qwen3-8b, hidden_size: 5120, intermediate_size: 17408, num_hidden_layers: 40, num_attention_heads: 40}
- id: Qwen/Qwen3-32B
  aliases: ["qwen3:32b"]
  config: {<<: *qwen3-8b, hidden_size: 5120, intermediate_size: 25600, num_hidden_layers: 64, num_attention_heads: 64}
- id: meta-llama/Llama-3.1-70B-Instruct
  aliases: ["llama3.1:70b"]
  gated: true
  config: &llama-70b
    {<<: *llama-8b, hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80, num_attention_heads: 64}
- {id: meta-llama/Llama-3.3-70B-Instruct, aliases: ["llama3.3:70b"], gated: true, config: *llama-70b}
- id: meta-llama/Llama-3.1-405B-Instruct
  aliases: ["llama3.1:405b"]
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
