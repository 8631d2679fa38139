"""How a byte-level vocabulary splits text into words. A GGUF holds only a name, which llama.cpp defines."""

from dataclasses import dataclass

from llama_wizard.bpe import LLAMA3_WORDS, QWEN2_WORDS


@dataclass(frozen=True)
class PreTokenizer:
    """Each pattern splits the pieces that the one before it made."""

    patterns: tuple[str, ...]
    ignores_merges: bool = False  # a word that is a token is taken whole
    adds_begin: bool = False  # unless the file says otherwise


_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# Combining marks count as letters.
_QWEN35_WORDS = QWEN2_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_BLOOM_WORDS = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)


def _cased_words(ending: str, number: str) -> str:
    """A capital letter after a small one starts a new word."""
    before, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    others = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return f"{before}{upper}*{lower}+{ending}|{before}{upper}+{lower}*{ending}|{number}|{others}"


UNNAMED = "default"
_BY_NAMES = {
    UNNAMED: PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2_WORDS, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum": PreTokenizer((_GPT2_WORDS,)),
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2_WORDS)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer((LLAMA3_WORDS,), True, True),
    "dbrx smaug-bpe": PreTokenizer((LLAMA3_WORDS,)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, LLAMA3_WORDS.replace(_THREE_DIGITS, r"\p{N}+")), True),
    "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open": PreTokenizer((QWEN2_WORDS,)),
    "qwen35": PreTokenizer((_QWEN35_WORDS,)),
    "tekken pixtral": PreTokenizer((_cased_words("", _DIGIT),), True, True),
    "gpt-4o llama4 kanana2": PreTokenizer((_cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", _THREE_DIGITS),)),
    "deepseek-v3 hunyuan-dense": PreTokenizer(_DEEPSEEK3),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2_WORDS, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM_WORDS,)),
    "viking": PreTokenizer((_BLOOM_WORDS, _DIGIT)),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _BY_NAMES.items() for name in names.split()}

# Ollama's converter leaves these unnamed, and Ollama then goes by the architecture.
BY_ARCHITECTURE = {
    **dict.fromkeys(("gptoss", "gpt-oss"), "gpt-4o"),
    **dict.fromkeys(("qwen2", "qwen25vl", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), "qwen2"),
    "mistral3": "tekken",
    "lfm2": "lfm2",
}
