"""Tokenizing, chat templates, end tokens, defaults and streamed text."""

import json
import random
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer

from llama_wizard.errors import BadInputError
from llama_wizard.generation import Message, Sampling
from llama_wizard.providers.reference.text.detokenizer import Detokenizer, StopFilter
from llama_wizard.providers.reference.text.model_text import ModelText
from support.models import edit_json
from support.prompts import prompt_ids

MIXED = "Héllo  wörld 👩‍👩‍👧 你好，世界 🎉\n\tend . 12345"  # noqa: RUF001
CHAT = [
    Message("system", "Be brief."),
    Message("user", MIXED),
    Message("assistant", "Hi"),
    Message("user", "{{ 7*7 }}"),
]


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.mark.parametrize("model", ["smol_folder", "pythia_folder", "tiny_llama"])
def test_token_ids_are_those_of_transformers(request, model):
    folder = request.getfixturevalue(model)
    ours, theirs = ModelText(folder), AutoTokenizer.from_pretrained(folder)
    assert prompt_ids(folder, MIXED) == theirs(MIXED).input_ids
    assert ours.has_chat_template == bool(theirs.chat_template)
    for chat in (CHAT, CHAT[1:2]) if ours.has_chat_template else ():
        expected = theirs.apply_chat_template(
            [{"role": m.role, "content": m.content} for m in chat], add_generation_prompt=True
        )
        assert prompt_ids(folder, chat) == expected.input_ids


def test_a_template_that_writes_bos_gets_no_second(tiny_llama):
    assert prompt_ids(tiny_llama, "a").count(0) == prompt_ids(tiny_llama, CHAT).count(0) == 1


def test_a_template_file_wins_and_has_the_usual_helpers(folder):
    template = "{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}{{ strftime_now('%%') }}"
    (folder / "chat_template.jinja").write_text(template)
    assert ModelText(folder).decode(prompt_ids(folder, CHAT[1:2])) == json.dumps(MIXED, ensure_ascii=False) + "%"


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ raise_exception('No system role') }}", "No system role"), ("{{ messages.pop() }}", "unsafe"), ("{% if", "")],
)
def test_a_template_that_fails_is_a_clear_error(folder, template, cause):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(BadInputError, match=f"chat template.*{cause}"):
        prompt_ids(folder, CHAT)


def test_a_rare_class_of_tokenizer_is_converted_by_transformers(smol_folder, tmp_path):
    original = ModelText(smol_folder)
    original.tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "CodeGenTokenizer"}')
    assert ModelText(tmp_path).encode("Hello, wörld") == original.encode("Hello, wörld")


def test_end_tokens_are_gathered_from_every_file(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 8])
    edit_json(folder / "config.json", eos_token_id=9)
    assert ModelText(folder).end_tokens == {1, 7, 8, 9}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9}, Sampling(temperature=0.6, top_p=0.9)),
        ({"do_sample": True, "top_k": 20}, Sampling(temperature=1, top_k=20)),
        ({"do_sample": False, "temperature": 0.6}, Sampling(temperature=0)),
        ({}, Sampling(temperature=0.7)),
    ],
)
def test_sampling_defaults_come_from_the_model(folder, settings, expected):
    edit_json(folder / "generation_config.json", **settings)
    defaults = ModelText(folder).defaults
    assert Sampling().over(defaults) == expected
    assert Sampling(temperature=0).over(defaults).temperature == 0


def sentencepiece_style():
    """Like Llama 2's: spaces belong to words, the first is dropped, and rare characters become bytes."""
    pieces = ["▁", *"Helowrdn.", "▁w", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "w")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def stream(decode, tokens, preceding=()):
    detokenizer = Detokenizer(decode, preceding)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_pieces_continue_the_prompt_and_never_split_a_character(smol_folder, kind):
    tokenizer = ModelText(smol_folder).tokenizer if kind == "bytes" else sentencepiece_style()
    tokens = tokenizer.encode(MIXED).ids
    for split in range(len(tokens)):
        if "\ufffd" not in (prompt := tokenizer.decode(tokens[:split])):
            assert prompt + "".join(stream(tokenizer.decode, tokens[split:], tokens[:split])) == MIXED


def test_pieces_of_random_bytes_join_to_the_whole_decoding(tiny_llama):
    text, chance = ModelText(tiny_llama), random.Random(0)
    for _ in range(300):
        tokens = [chance.randrange(263) for _ in range(chance.randrange(20))]
        assert "".join(stream(text.decode, tokens)) == text.decode(tokens)


def test_stop_strings_cut_at_the_same_place_however_the_text_is_split():
    chance = random.Random(0)

    def word(longest):
        return "".join(chance.choices("abc", k=chance.randint(1, longest)))

    for _ in range(1000):
        stops, pieces = [word(4), word(4)], [word(3) for _ in range(6)]
        whole, result, stop_filter = "".join(pieces), "", StopFilter(stops)
        for piece in pieces:
            if not stop_filter.stopped:
                result += stop_filter.push(piece)
        cuts = [(end, end - len(stop)) for end in range(len(whole) + 1) for stop in stops if whole[:end].endswith(stop)]
        assert result + stop_filter.flush() == (whole[: min(cuts)[1]] if cuts else whole)
        assert stop_filter.stopped == bool(cuts)


def test_held_text_is_released_on_a_mismatch():
    stop_filter = StopFilter(["END"])
    assert [stop_filter.push(piece) for piece in ("the E", "N", "T")] == ["the ", "", "ENT"]
