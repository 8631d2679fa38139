"""Reads a model's tokenizer from its files."""

from pathlib import Path

from tokenizers import Tokenizer

from llama_wizard.checkpoint import FETCH_AGAIN
from llama_wizard.errors import BadInputError
from llama_wizard.hub import OLDER_TOKENIZER_FILES, TOKENIZER_FILE


def load_tokenizer(folder: Path) -> Tokenizer:
    if not any((folder / name).exists() for name in (TOKENIZER_FILE, *OLDER_TOKENIZER_FILES)):
        raise BadInputError(f"{folder} has no {TOKENIZER_FILE}.", "Copy the model's tokenizer files into it.")
    try:
        if (folder / TOKENIZER_FILE).exists():
            tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        else:
            # transformers takes seconds to import, so it is used only to convert older files.
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    except Exception as error:  # tokenizers raises the bare type
        raise BadInputError(f"Can't read the tokenizer in {folder}: {error}", FETCH_AGAIN) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
