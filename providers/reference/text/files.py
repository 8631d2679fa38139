"""Opens and copies a model's text files, with the ones that its vocabulary implies where it lacks them."""

from pathlib import Path

from llama_wizard.checkpoint.containers import meta_folder
from llama_wizard.providers.reference.text.tokenizer import read_tokenizer, reading
from llama_wizard.providers.reference.text.vocabularies.implied import implied_by_meta, implied_by_tekken
from llama_wizard.text_files import SENTENCEPIECE_FILE, TEKKEN_FILE, TOKENIZER_FILE, TextFiles


def open_text_files(folder: Path, adapter: Path | None = None) -> TextFiles:
    implied = {}
    vocabulary = TextFiles(folder).vocabulary
    if (file := vocabulary.get(TEKKEN_FILE)) and TOKENIZER_FILE not in vocabulary:
        with reading(file):
            implied = implied_by_tekken(file.read_bytes())
    elif (file := vocabulary.get(SENTENCEPIECE_FILE)) and meta_folder(folder):
        with reading(file):
            implied = implied_by_meta(file.read_bytes())
    return TextFiles(folder, adapter, implied)


def write_text_files(folder: Path, adapter: Path | None, target: Path) -> None:
    """Gives `target` every text file that other programs expect of the merged model, tokenizer.json included."""
    files = open_text_files(folder, adapter)
    files.write(target)
    if TOKENIZER_FILE not in files.vocabulary:
        (target / TOKENIZER_FILE).write_text(read_tokenizer(files).to_str(), "utf-8")
