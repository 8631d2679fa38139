"""Each architecture that our decoder runs, read from its config. The defaults are those of transformers."""

from collections.abc import Callable

from llama_wizard.architecture.families import eleuther, gemma, gemma4, gpt_oss, granite, lfm2, llama, mistral, qwen
from llama_wizard.architecture.spec import ModelSpec
from llama_wizard.checkpoint.values import Values

# By `model_type`.
FAMILIES: dict[str, Callable[[Values], ModelSpec]] = {
    "llama": llama.llama,
    "phi3": llama.phi3,
    "smollm3": llama.smollm3,
    "mistral": mistral.mistral,
    "ministral3": mistral.ministral3,
    "mixtral": mistral.mixtral,
    "qwen2": qwen.qwen2,
    "qwen2_vl_text": qwen.qwen2_vl_text,
    "qwen2_5_vl_text": qwen.qwen2_vl_text,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_vl_text": qwen.qwen3_vl_text,
    "qwen3_vl_moe_text": qwen.qwen3_vl_moe_text,
    "qwen3_next": qwen.qwen3_next,
    "qwen3_5_text": qwen.qwen3_5_text,
    "qwen3_5_moe_text": qwen.qwen3_5_moe_text,
    "gemma3_text": gemma.gemma3_text,
    "gemma4_text": gemma4.gemma4_text,
    "gemma4_unified_text": gemma4.gemma4_unified_text,
    "gpt_oss": gpt_oss.gpt_oss,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "granite": granite.granite,
    "granitemoe": granite.granitemoe,
    "granitemoeshared": granite.granitemoeshared,
    "granitemoehybrid": granite.granitemoehybrid,
    "gpt_neox": eleuther.gpt_neox,
    "gptj": eleuther.gptj,
}
READS_PER_LAYER_CONFIG = ("gemma4_text", "gemma4_unified_text")
