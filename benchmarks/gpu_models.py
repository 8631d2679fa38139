"""The shapes of the models that the GPU benchmarks fill with random weights."""

from llama_wizard import gpu_kernels
from llama_wizard.providers.reference.model.limits import Limits

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def card_limits(max_seq_len: int, batch: int) -> Limits:
    return Limits(max_seq_len, batch, gpu_kernels.PREFILL_TOKENS, gpu_kernels.PREFILL_TOKENS_BESIDE_DECODING)
