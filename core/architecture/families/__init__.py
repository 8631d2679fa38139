"""Each architecture that our decoder runs, read from its config. The defaults are those of transformers."""

from collections.abc import Callable

from llama_wizard.architecture.families import eleuther, gemma, llama, qwen
from llama_wizard.architecture.spec import ModelSpec
from llama_wizard.checkpoint.values import Values

# By `model_type`.
FAMILIES: dict[str, Callable[[Values], ModelSpec]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "phi3": llama.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "gemma3_text": gemma.gemma3_text,
    "gemma3": gemma.gemma3,
    "gpt_neox": eleuther.gpt_neox,
    "gptj": eleuther.gptj,
}
