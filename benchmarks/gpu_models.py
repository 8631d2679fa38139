"""The shapes of the models that the GPU benchmarks fill with random weights."""

from llama_wizard import gpu_kernels
from llama_wizard.providers.reference.model.limits import Limits

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
# Qwen3-30B-A3B with a quarter of its layers, so that it fits any card that the dense model does.
MIXTURE = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
# Qwen3.5-4B.
HYBRID = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# Offloading starts from a checkpoint, and this one is quick to write.
OFFLOADED = MIXTURE | {"vocab_size": 4096, "num_hidden_layers": 2, "num_experts": 32}
# Laid over any of those for a rehearsal on the CPU.
TINY = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "full_attention_interval": 2,
    "moe_intermediate_size": 32,
}


def card_limits(max_seq_len: int, batch: int) -> Limits:
    return Limits(max_seq_len, batch, gpu_kernels.PREFILL_TOKENS, gpu_kernels.PREFILL_TOKENS_BESIDE_DECODING)
