"""Meta's params.json, as the config.json that transformers would have for it."""

from typing import Any

from llama_wizard.checkpoint.values import Values
from llama_wizard.errors import BadInputError

PARAMS_FILE = "params.json"

_KNOWN_KEYS = {
    *("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "vocab_size", "norm_eps"),
    *("hidden_dim", "ffn_dim_multiplier", "multiple_of", "max_seq_len", "max_batch_size"),
    *("rope_theta", "use_scaled_rope", "rope_scale_factor"),
}
_LLAMA_2_VOCABULARY = 32000  # its file says -1
_SMALL_LLAMA_3_2 = ((2048, 16), (3072, 28))  # width and layers


def _context(params: Values) -> int:
    """The file does not say, so this goes by what each generation's file looks like."""
    if params.flag("use_scaled_rope", False):
        return 131072
    if params.get("rope_theta"):
        return 16384 if params.get("rope_theta") == 1e6 else 8192  # Code Llama, or Llama 3
    return 2048 if params.get("norm_eps") == 1e-6 else 4096


def config_from_params(written: dict[str, Any], model: str) -> dict[str, Any]:
    params = Values(written, model, PARAMS_FILE)
    if unknown := [key for key, value in written.items() if key not in _KNOWN_KEYS and value not in (None, False, -1)]:
        raise BadInputError(
            f"The {PARAMS_FILE} of {model} sets {unknown[0]}, which no Llama 1 to 3.3 text model has.",
            "Use the model's copy in the transformers format.",
        )
    width, layers, heads = (params.count(key) for key in ("dim", "n_layers", "n_heads"))
    inner = int(8 * width // 3 * params.number("ffn_dim_multiplier", 1))
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": float(params.number("rope_theta", 1e4))}
    if params.flag("use_scaled_rope", False):
        rope |= {
            "rope_type": "llama3",
            "factor": float(params.number("rope_scale_factor", 32 if (width, layers) in _SMALL_LLAMA_3_2 else 8)),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": _LLAMA_2_VOCABULARY if params.get("vocab_size", -1) == -1 else params.count("vocab_size"),
        "hidden_size": width,
        "intermediate_size": params.count("hidden_dim", inner + -inner % params.count("multiple_of", 256)),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": params.count("n_kv_heads", heads),
        "head_dim": params.count("head_dim", width // heads),
        "max_position_embeddings": params.count("max_seq_len", _context(params)),
        "rms_norm_eps": float(params.number("norm_eps", 1e-5)),
        "rope_parameters": rope,
    }
