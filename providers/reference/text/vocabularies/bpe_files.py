"""The vocab.json and merges.txt of GPT-2's and Qwen's families. The tokenizer's class tells how text is split."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, normalizers

from llama_wizard.bpe import QWEN2_WORDS
from llama_wizard.providers.reference.text.vocabularies.byte_level import byte_level_tokenizer

CLASSES = ("GPT2", "GPTNeoX", "Qwen2")


def read_bpe_files(vocabulary: Path, merges: Path, family: str, config: dict[str, Any]) -> Tokenizer:
    model = models.BPE.from_file(str(vocabulary), str(merges))
    pattern = QWEN2_WORDS if family == "Qwen2" else None
    tokenizer = byte_level_tokenizer(model, pattern, bool(config.get("add_prefix_space")))
    if family != "GPT2":
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer
