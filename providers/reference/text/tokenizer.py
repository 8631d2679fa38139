"""Reads a model's tokenizer, and the settings that go with it, from its files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from llama_wizard.checkpoint.containers import meta_folder
from llama_wizard.checkpoint.stored import FETCH_AGAIN, read_start
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.files import read_model_json
from llama_wizard.providers.reference.text.vocabularies.meta_text import implied_files
from llama_wizard.providers.reference.text.vocabularies.sentencepiece_model import read_sentencepiece
from llama_wizard.providers.reference.text.vocabularies.tiktoken_model import is_tiktoken, read_tiktoken
from llama_wizard.text_files import (
    ADDED_TOKENS_FILE,
    SENTENCEPIECE_FILE,
    TOKENIZER_CONFIG,
    TOKENIZER_FILE,
    TextFiles,
    has_vocabulary,
)

_PLAIN_CLASSES = ("Llama", "CodeLlama", "Gemma", "PreTrained", "Tokenizers")  # others may renumber the pieces


@contextmanager
def reading(path: Path) -> Iterator[None]:
    if path.is_file():
        read_start(path, 8)  # refuses a Git LFS pointer
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # tokenizers raises the bare type
        raise BadInputError(f"Can't read the tokenizer in {path}: {error}", FETCH_AGAIN) from error


def find_model_file(folder: Path) -> Path | None:
    return TextFiles(folder).path(SENTENCEPIECE_FILE)


def read_text_config(folder: Path, filename: str) -> dict[str, Any]:
    """One of the model's JSON files, or what Meta's layout implies for it. Empty if there is neither."""
    if not (folder / filename).exists() and meta_folder(folder) and (file := find_model_file(folder)):
        with reading(file):
            return implied_files(file.read_bytes()).get(filename, {})
    return read_model_json(folder / filename, required=False)


def _add_listed_tokens(tokenizer: Tokenizer, files: TextFiles, config: dict[str, Any]) -> None:
    older = files.settings(ADDED_TOKENS_FILE)
    listed: dict[int, Any] = {number: {"content": text, "special": True} for text, number in older.items()}
    listed |= {int(number): token for number, token in config.get("added_tokens_decoder", {}).items()}
    for number, token in sorted(listed.items()):
        options = {key: bool(token.get(key)) for key in ("special", "lstrip", "rstrip", "single_word", "normalized")}
        tokenizer.add_tokens([AddedToken(token["content"], **options)])
        if tokenizer.token_to_id(token["content"]) != number:
            raise ValueError(f"{token['content']!r} can't be token {number}")


def _convert(files: TextFiles) -> Tokenizer:
    folder = files.vocabulary_folder
    file, config = files.path(SENTENCEPIECE_FILE), files.settings(TOKENIZER_CONFIG)
    if file and str(config.get("tokenizer_class") or "Llama").startswith(_PLAIN_CLASSES):
        with reading(file):
            data = file.read_bytes()
            if is_tiktoken(data):
                return read_tiktoken(data)
            tokenizer = read_sentencepiece(data, config)
            _add_listed_tokens(tokenizer, files, config)
            return tokenizer
    if not has_vocabulary(files.vocabulary):
        wanted = SENTENCEPIECE_FILE if meta_folder(folder) else TOKENIZER_FILE
        raise BadInputError(f"{folder} has no {wanted}.", "Copy the model's tokenizer files into it.")
    with reading(folder):
        # transformers takes seconds to import, so it is the last resort.
        from transformers import AutoTokenizer

        converted: Tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
        return converted


def load_tokenizer(folder: Path, adapter: Path | None = None) -> Tokenizer:
    return read_tokenizer(TextFiles(folder, adapter))


def read_tokenizer(files: TextFiles) -> Tokenizer:
    if file := files.path(TOKENIZER_FILE):
        with reading(file):
            tokenizer = Tokenizer.from_file(str(file))
    else:
        tokenizer = _convert(files)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
