"""Both kinds of tokenizer.model, against the libraries that define them."""

import json
import random
from collections import Counter
from importlib import resources

import pytest
import sentencepiece
import tiktoken

from llama_wizard.errors import BadInputError
from llama_wizard.generation import Message
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.providers.reference.text.tokenizer import load_tokenizer
from llama_wizard.providers.reference.text.vocabularies.tiktoken_model import SPLIT_PATTERN
from support.exports import save_ranks
from support.prompts import prompt_ids

PROSE = resources.files("llama_wizard.templates").joinpath("prose.txt").read_text()
PIECES = [
    *PROSE.split()[:200],
    *[" "] * 120,
    "  ",
    "\n",
    "\r\n",
    "\t",
    "'LL",
    "12345",
    "é",
    "日本語",
    "🦙",
    "ﬁ",
    "\xad",
]
CHAT = [Message("system", "Be brief."), Message("user", "Hi"), Message("assistant", "Yes"), Message("user", "Go on")]
LLAMA_2 = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}


def texts():
    generator = random.Random(0)
    return [PROSE, "", *("".join(generator.choices(PIECES, k=generator.randint(1, 12))) for _ in range(300))]


@pytest.fixture
def folder(tmp_path):
    """In Meta's layout, but for the weights."""
    (tmp_path / "params.json").write_text("{}")
    return tmp_path


@pytest.fixture
def ranks(folder):
    data = PROSE.encode()
    common = Counter(data[at : at + size] for size in (2, 3, 4, 5) for at in range(len(data) - size))
    tokens = [*(bytes([byte]) for byte in range(256)), *(token for token, _ in common.most_common(1500))]
    save_ranks(folder / "tokenizer.model", tokens)
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding("test", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={})


def train(folder, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.replace(". ", ".\n").splitlines()),
        model_prefix=str(folder / "tokenizer"),
        vocab_size=600,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


def test_tiktoken_ranks_encode_as_tiktoken_does(folder, ranks):
    tokenizer = load_tokenizer(folder)
    for text in texts():
        ids = tokenizer.encode(text).ids
        assert ids == [ranks.n_vocab, *ranks.encode(text)]
        assert tokenizer.decode(ids) == text


def test_llama_3s_dialogue_and_end_tokens(folder, ranks):
    text, first = ModelText(folder), ranks.n_vocab

    def header(role):
        return [first + 6, *ranks.encode(role), first + 7, *ranks.encode("\n\n")]

    turns = [token for turn in CHAT for token in (*header(turn.role), *ranks.encode(turn.content), first + 9)]
    assert prompt_ids(folder, CHAT) == [first, *turns, *header("assistant")]
    assert text.end_tokens == {first + 1, first + 8, first + 9}


@pytest.mark.parametrize(
    "options",
    [LLAMA_2, {**LLAMA_2, "add_dummy_prefix": False}, {"model_type": "unigram", "byte_fallback": True}],
    ids=["llama", "no prefix", "unigram"],
)
def test_sentencepiece_models_encode_as_sentencepiece_does(folder, options):
    reference, tokenizer = train(folder, **options), load_tokenizer(folder)
    for text in texts():
        ids = tokenizer.encode(text).ids
        assert ids == reference.encode(text, add_bos=True), text
        assert tokenizer.decode(ids) == reference.decode(ids)


def test_llama_2s_dialogue_and_end_token(folder):
    reference, text = train(folder, **LLAMA_2), ModelText(folder)
    first = reference.encode("[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST] Yes ", add_bos=True, add_eos=True)
    assert prompt_ids(folder, CHAT) == first + reference.encode("[INST] Go on [/INST]", add_bos=True)
    assert text.end_tokens == {2}


def test_a_transformers_folder_with_only_sentencepiece_keeps_its_added_tokens(tmp_path):
    reference = train(tmp_path, **LLAMA_2)
    added = {str(len(reference)): {"content": "<|end|>", "special": True}}
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("the end<|end|>").ids == [1, *reference.encode("the end"), len(reference)]
    assert tokenizer.encode("<|end|>.").tokens == ["<s>", "<|end|>", "."]


def test_a_damaged_tokenizer_model_is_read_or_refused_cleanly(folder, ranks):
    file, generator, refused = folder / "tokenizer.model", random.Random(0), 0
    originals = [file.read_bytes()[:3000]]
    train(folder, **LLAMA_2)
    for data in [*originals, file.read_bytes()] * 20:
        at = generator.randrange(len(data))
        file.write_bytes(data[:at] + generator.choice([b"", bytes([generator.randrange(256)]) + data[at + 1 :]]))
        try:
            load_tokenizer(folder)
        except BadInputError as error:
            refused += "tokenizer.model" in str(error)
    assert refused > 10
    file.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(BadInputError, match="git lfs pull"):
        load_tokenizer(folder)
