"""What engines and measures are called on the command line, in saved results and in reports."""

from typing import NamedTuple


class Contender(NamedTuple):
    label: str
    family: str
    weights: str
    kernel: str | None = None


FP8, INT8, INT4, AVX2 = "ours-fp8", "ours-int8", "ours-int4", "ours-fp8-avx2"
OLLAMA, LLAMA_Q8, LLAMA_Q4, TRANSFORMERS = "ollama-q8", "llama.cpp-q8", "llama.cpp-q4", "transformers"

# In running order: the engines that most targets compare are neighbours, so they see the same machine.
ENGINES = {
    AVX2: Contender("llama-wizard FP8, AVX2 forced", "ours", "fp8", "avx2"),
    TRANSFORMERS: Contender("transformers bf16", "transformers", "bfloat16"),
    FP8: Contender("llama-wizard FP8", "ours", "fp8"),
    OLLAMA: Contender("Ollama Q8_0", "ollama", "Q8_0"),
    LLAMA_Q8: Contender("llama.cpp Q8_0", "llama.cpp", "Q8_0"),
    INT8: Contender("llama-wizard int8", "ours", "int8"),
    INT4: Contender("llama-wizard int4", "ours", "int4"),
    LLAMA_Q4: Contender("llama.cpp Q4_0", "llama.cpp", "Q4_0"),
}
REPORT_ORDER = (FP8, INT8, INT4, AVX2, OLLAMA, LLAMA_Q8, LLAMA_Q4, TRANSFORMERS)

MEASURES = ("limits", "decode", "batch", "prefill", "long", "speculation", "start", "memory", "accuracy")

# These stand where an engine's name would, in the samples of limits and of speculation.
MACHINE, PLAIN, LOOKUP, DRAFT = "machine", "plain", "look-up", "draft"

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
