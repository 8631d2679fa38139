"""Mistral's tekken.json: special tokens, then ranks of byte strings."""

import json
import re
from typing import Any

from tokenizers import Tokenizer, models

from llama_wizard.bpe import merges_for
from llama_wizard.providers.reference.text.vocabularies.byte_level import byte_level_tokenizer, spelling_of, start_with

BEGIN = "<s>"
END = "</s>"
# Older files don't list their special tokens.
_UNLISTED = (
    *("<unk>", BEGIN, END, "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def version_of(data: bytes) -> int:
    """Of the dialogue format. A search spares every start a second parsing of the file's 15 MB."""
    if not (found := re.search(rb'"version"\s*:\s*"v(\d+)"', data)):
        raise ValueError("it names no version")
    return int(found[1])


def _special_tokens(content: dict[str, Any]) -> list[str]:
    listed = {entry["rank"]: entry["token_str"] for entry in content.get("special_tokens") or ()}
    named = listed or dict(enumerate(_UNLISTED))
    count = content["config"].get("default_num_special_tokens", len(named))
    return [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(count)]


def read_tekken(data: bytes) -> Tokenizer:
    content = json.loads(data)
    special = _special_tokens(content)
    size = content["config"].get("default_vocab_size")
    # The file ranks more tokens than the model has.
    used = content["vocab"][: size - len(special)] if size else content["vocab"]
    ranked = [spelling_of(entry["token_bytes"]) for entry in used]
    ids = {token: number for number, token in enumerate([*special, *ranked])}
    model = models.BPE(ids, merges_for(ranked), ignore_merges=True)
    tokenizer = byte_level_tokenizer(model, content["config"]["pattern"])
    tokenizer.add_special_tokens(special)
    start_with(tokenizer, BEGIN)
    return tokenizer
