"""Vocabularies in other files than tokenizer.json, against the libraries that define them."""

import base64
import json
import random
from collections import Counter

import pytest
import tiktoken

from llama_wizard.bpe import LLAMA3_WORDS
from llama_wizard.errors import BadInputError
from llama_wizard.generation import Message, Tool, ToolCall
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.providers.reference.text.tokenizer import load_tokenizer
from support.exports import save_ranks
from support.prompts import prompt_ids
from support.text_models import LLAMA_2, PROSE, train_sentencepiece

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
    return tiktoken.Encoding("test", pat_str=LLAMA3_WORDS, mergeable_ranks=ranks, special_tokens={})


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
    reference, tokenizer = train_sentencepiece(folder, **options), load_tokenizer(folder)
    for text in texts():
        ids = tokenizer.encode(text).ids
        assert ids == reference.encode(text, add_bos=True), text
        assert tokenizer.decode(ids) == reference.decode(ids)


def test_llama_2s_dialogue_and_end_token(folder):
    reference, text = train_sentencepiece(folder, **LLAMA_2), ModelText(folder)
    first = reference.encode("[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST] Yes ", add_bos=True, add_eos=True)
    assert prompt_ids(folder, CHAT) == first + reference.encode("[INST] Go on [/INST]", add_bos=True)
    assert text.end_tokens == {2}


def test_a_transformers_folder_with_only_sentencepiece_keeps_its_added_tokens(tmp_path):
    reference = train_sentencepiece(tmp_path, **LLAMA_2)
    added = {str(len(reference)): {"content": "<|end|>", "special": True}}
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("the end<|end|>").ids == [1, *reference.encode("the end"), len(reference)]
    assert tokenizer.encode("<|end|>.").tokens == ["<s>", "<|end|>", "."]


def test_a_damaged_tokenizer_model_is_read_or_refused_cleanly(folder, ranks):
    file, generator, refused = folder / "tokenizer.model", random.Random(0), 0
    originals = [file.read_bytes()[:3000]]
    train_sentencepiece(folder, **LLAMA_2)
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


def save_tekken(folder, version):
    data = PROSE.encode()
    common = Counter(data[at : at + size] for size in (2, 3, 4) for at in range(len(data) - size))
    tokens = [*(bytes([byte]) for byte in range(256)), *(token for token, _ in common.most_common(900))]
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "<pad>"]
    config = {"pattern": LLAMA3_WORDS, "default_vocab_size": 1000, "default_num_special_tokens": 30}
    content = {
        "config": config | {"version": version},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(tokens)],
        "special_tokens": [{"rank": rank, "token_str": token} for rank, token in enumerate(special)],
    }
    (folder / "tekken.json").write_text(json.dumps(content))


def test_tekken_encodes_as_the_converter_of_transformers_does(tmp_path):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    save_tekken(tmp_path, "v13")
    ours, theirs = ModelText(tmp_path), MistralConverter(str(tmp_path / "tekken.json")).converted()
    assert ours.tokenizer.get_vocab() == theirs.get_vocab()
    for text in [*texts(), "[INST]Hi[/INST]"]:
        assert ours.encode(text) == [1, *theirs.encode(text).ids]
    assert ours.end_tokens == {2}


LISTED = (
    '[AVAILABLE_TOOLS][{"type": "function", "function": {"name": "now", "description": "", '
    '"parameters": {"type": "object", "properties": {}}}}][/AVAILABLE_TOOLS]'
)
SYSTEM, FIRST = "[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT]", "[INST]Hi[/INST]Yes</s>"
AS_LIST = '[TOOL_CALLS][{"name": "now", "arguments": {}, "id": "abcdefghi"}]</s>[TOOL_RESULTS]'


@pytest.mark.parametrize(
    ("version", "prompt"),
    [
        ("v3", f'{FIRST}{LISTED}[INST]Be brief.\n\nGo on[/INST]{AS_LIST}{{"content": "noon", "call_id": "abcdefghi"}}'),
        ("v7", f"{SYSTEM}{FIRST}{LISTED}[INST]Go on[/INST]{AS_LIST}abcdefghi[TOOL_CONTENT]noon"),
        ("v13", f"{SYSTEM}{LISTED}{FIRST}[INST]Go on[/INST][TOOL_CALLS]now[ARGS]{{}}</s>[TOOL_RESULTS]noon"),
    ],
    ids=["v3", "v7", "v13"],
)
def test_tekken_alone_implies_the_dialogue_of_its_version(tmp_path, version, prompt):
    save_tekken(tmp_path, version)
    call = ToolCall("abcdefghi", "now", "{}")
    chat = [*CHAT, Message("assistant", "", (call,)), Message("tool", "noon", tool_call_id=call.id)]
    tokens = prompt_ids(tmp_path, chat, tools=[Tool("now")])
    assert load_tokenizer(tmp_path).decode(tokens, False) == f"<s>{prompt}[/TOOL_RESULTS]"


@pytest.mark.parametrize("family", ["GPT2", "GPTNeoX", "Qwen2"])
def test_vocab_and_merges_encode_as_transformers_does(smol_folder, tmp_path, family):
    from transformers import AutoTokenizer

    load_tokenizer(smol_folder).model.save(str(tmp_path))
    config = {"tokenizer_class": f"{family}Tokenizer", "eos_token": "<|endoftext|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    text = "I'LL pay 12345 for\r\n  e\u0301 (猫)<|endoftext|>"
    assert load_tokenizer(tmp_path).encode(text).ids == AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
