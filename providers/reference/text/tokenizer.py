"""Builds a model's tokenizer from its vocabulary, and the tokens that its other files add."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from llama_wizard.checkpoint.containers import meta_folder
from llama_wizard.checkpoint.stored import FETCH_AGAIN, read_start
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.providers.reference.text.vocabularies import bpe_files
from llama_wizard.providers.reference.text.vocabularies.byte_level import start_with
from llama_wizard.providers.reference.text.vocabularies.sentencepiece_model import read_sentencepiece
from llama_wizard.providers.reference.text.vocabularies.tekken import read_tekken
from llama_wizard.providers.reference.text.vocabularies.tiktoken_model import is_tiktoken, read_tiktoken
from llama_wizard.text_files import (
    ADDED_TOKENS_FILE,
    BPE_FILES,
    SENTENCEPIECE_FILE,
    SPECIAL_TOKENS_FILE,
    TEKKEN_FILE,
    TOKENIZER_CONFIG,
    TOKENIZER_FILE,
    TextFiles,
    has_vocabulary,
)

_PLAIN_CLASSES = ("Llama", "CodeLlama", "Gemma", "PreTrained", "Tokenizers")  # others may renumber SentencePiece's ids
_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any failure to read a tokenizer's file into an error that names it."""
    if path.is_file():
        read_start(path, 8)  # refuses a Git LFS pointer
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the tokenizers library raises Exception itself
        raise BadInputError(f"Can't read the tokenizer in {path}: {error}", FETCH_AGAIN) from error


def _content(token: object) -> str | None:
    """The files give a token as its text, or as an object with its flags."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) and content else None


def _token_settings(files: TextFiles) -> dict[str, Any]:
    config = files.settings(TOKENIZER_CONFIG)
    return files.settings(SPECIAL_TOKENS_FILE) | {key: value for key, value in config.items() if value is not None}


def tokens_by_role(files: TextFiles) -> dict[str, str]:
    """Such as {"bos_token": "<s>"}. Templates use them under these names."""
    settings = _token_settings(files)
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        settings |= extra
    roles = dict.fromkeys([*_ROLES, *(key for key in settings if key.endswith("_token"))])
    return {role: content for role in roles if (content := _content(settings.get(role)))}


def _add_numbered_tokens(tokenizer: Tokenizer, files: TextFiles, special: list[str]) -> None:
    """As in transformers, the side files add the tokens that the vocabulary lacks, and their flags win."""
    listed = {int(id): token for id, token in files.settings(TOKENIZER_CONFIG).get("added_tokens_decoder", {}).items()}
    present = tokenizer.get_added_tokens_decoder()
    # Such a file has no flags. Beside a converted vocabulary, what it lists is nearly always a chat format's marks.
    is_converted = TOKENIZER_FILE not in files.vocabulary
    for text, id in files.settings(ADDED_TOKENS_FILE).items():
        if id not in present:
            listed.setdefault(id, {"content": text, "special": is_converted or text in special})
    changed = [
        AddedToken(token["content"], **{flag: bool(token.get(flag)) for flag in _FLAGS})
        for id, token in sorted(listed.items())
        if id not in present or any(getattr(present[id], flag) != bool(token.get(flag)) for flag in _FLAGS)
    ]
    if changed:
        tokenizer.add_tokens(changed)
    for id, token in listed.items() if is_converted else ():
        if tokenizer.token_to_id(token["content"]) != id:
            raise ValueError(f"{token['content']!r} can't be token {id}")


def _add_side_tokens(tokenizer: Tokenizer, files: TextFiles) -> None:
    settings = _token_settings(files)
    listed = [token for key in _TOKEN_LISTS if isinstance(settings.get(key), list) for token in settings[key]]
    special = [*tokens_by_role(files).values(), *filter(None, map(_content, listed))]
    _add_numbered_tokens(tokenizer, files, special)
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    if missing := [text for text in dict.fromkeys(special) if text not in present]:
        tokenizer.add_special_tokens(missing)


def _convert_with_transformers(folder: Path) -> Tokenizer:
    """For a rare class of tokenizer. Importing transformers takes seconds, so no other path does."""
    from transformers import AutoTokenizer

    with reading(folder):
        converted: Tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
        return converted


def _read_vocabulary(files: TextFiles) -> Tokenizer:
    folder, vocabulary = files.vocabulary_folder, files.vocabulary
    if file := vocabulary.get(TOKENIZER_FILE):
        with reading(file):
            return Tokenizer.from_file(str(file))
    if file := vocabulary.get(TEKKEN_FILE):
        with reading(file):
            return read_tekken(file.read_bytes())
    if not has_vocabulary(vocabulary):
        wanted = SENTENCEPIECE_FILE if meta_folder(folder) else TOKENIZER_FILE
        raise BadInputError(f"{folder} has no {wanted}.", "Copy the model's tokenizer files into it.")
    config = files.settings(TOKENIZER_CONFIG)
    class_name = str(config.get("tokenizer_class") or "Llama")
    if (file := vocabulary.get(SENTENCEPIECE_FILE)) and class_name.startswith(_PLAIN_CLASSES):
        with reading(file):
            data = file.read_bytes()
            return read_tiktoken(data) if is_tiktoken(data) else read_sentencepiece(data, config)
    family = class_name.partition("Tokenizer")[0]
    if family in bpe_files.CLASSES and vocabulary.keys() >= set(BPE_FILES):
        with reading(folder):
            tokenizer = bpe_files.read_bpe_files(vocabulary[BPE_FILES[0]], vocabulary[BPE_FILES[1]], family, config)
            if config.get("add_bos_token"):
                start_with(tokenizer, tokens_by_role(files)["bos_token"])
            return tokenizer
    return _convert_with_transformers(folder)


def read_tokenizer(files: TextFiles) -> Tokenizer:
    tokenizer = _read_vocabulary(files)
    with reading(files.path(TOKENIZER_CONFIG) or files.vocabulary_folder):
        _add_side_tokens(tokenizer, files)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def load_tokenizer(folder: Path, adapter: Path | None = None) -> Tokenizer:
    return read_tokenizer(TextFiles(folder, adapter))
