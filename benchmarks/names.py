"""What engines and measures are called on the command line, in saved results and in reports."""

from typing import NamedTuple


class Contender(NamedTuple):
    label: str
    family: str
    weights: str

    @property
    def reads_gguf(self) -> bool:
        return self.weights.startswith("Q")


FP8, INT8, INT4, GGUF = "ours-fp8", "ours-int8", "ours-int4", "ours-q4"
OLLAMA, LLAMA_Q8, BENCH_Q8 = "ollama-q8", "llama.cpp-q8", "bench-q8"
OLLAMA_Q4, LLAMA_Q4, BENCH_Q4 = "ollama-q4", "llama.cpp-q4", "bench-q4"
TRANSFORMERS = "transformers"

# In running order: the engines that most targets compare are neighbours, so they see the same machine.
ENGINES = {
    TRANSFORMERS: Contender("transformers bf16", "transformers", "bfloat16"),
    OLLAMA: Contender("Ollama Q8_0", "ollama", "Q8_0"),
    LLAMA_Q8: Contender("llama.cpp Q8_0", "llama.cpp", "Q8_0"),
    FP8: Contender("llama-wizard FP8", "ours", "fp8"),
    BENCH_Q8: Contender("llama-bench Q8_0", "llama-bench", "Q8_0"),
    INT8: Contender("llama-wizard int8", "ours", "int8"),
    BENCH_Q4: Contender("llama-bench Q4_K_M", "llama-bench", "Q4_K_M"),
    INT4: Contender("llama-wizard int4", "ours", "int4"),
    GGUF: Contender("llama-wizard Q4_K_M", "ours", "Q4_K_M"),
    LLAMA_Q4: Contender("llama.cpp Q4_K_M", "llama.cpp", "Q4_K_M"),
    OLLAMA_Q4: Contender("Ollama Q4_K_M", "ollama", "Q4_K_M"),
}
EIGHT_BIT_PEERS = (BENCH_Q8, LLAMA_Q8, OLLAMA)
FOUR_BIT_PEERS = (BENCH_Q4, LLAMA_Q4, OLLAMA_Q4)
REPORT_ORDER = (FP8, INT8, *EIGHT_BIT_PEERS, INT4, GGUF, *FOUR_BIT_PEERS, TRANSFORMERS)

MEASURES = ("limits", "decode", "batch", "prefill", "long", "speculation", "start", "memory", "accuracy")

# These stand where an engine's name would, in the samples of limits and of speculation.
MACHINE, PLAIN, LOOKUP, DRAFT = "machine", "plain", "look-up", "draft"

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
