"""No legal request costs without bound, and what a request's choices share is done once."""

import random
from dataclasses import replace
from functools import reduce

import pytest

from llama_wizard.errors import OptionError
from llama_wizard.generation import Message, Request, Sampling, Tool
from llama_wizard.providers.reference.text import model_text, windows
from llama_wizard.providers.reference.text.chat.sandbox import Sandbox
from llama_wizard.providers.reference.text.constraints import grammar
from llama_wizard.providers.reference.text.detokenizer import Detokenizer
from llama_wizard.providers.reference.text.model_text import ModelText
from support.prompts import reader_of
from support.text_models import LLAMA_2, answer_with, text_model, train_sentencepiece

HI = [Message("user", "Hi")]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("text"))


def chain(length, prefix="#/$defs/d"):
    links = {
        f"d{at}": {"$anchor": f"d{at}", "type": "object", "properties": {"a": {"$ref": f"{prefix}{at + 1}"}}}
        for at in range(length)
    }
    return {"$defs": links | {f"d{length}": {"$anchor": f"d{length}"}}, "$ref": f"{prefix}0"}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (chain(1000), r"256 levels deep through \$ref"),
        (chain(1500, "#d"), "too complex"),  # only the trial compilation sees through anchors
        (reduce(lambda inner, _: {"items": inner}, range(5000), {}), "64 levels"),
        ({"enum": list(range(300_000))}, "200,000 JSON values"),
        ({"properties": {"a": {"pattern": "^(?!q)"}}}, r"\(\?!q\).*look-around"),
    ],
    ids=["references", "anchors", "nesting", "size", "pattern"],
)
def test_a_schema_past_a_limit_is_refused_by_name(text, schema, cause):
    forced = Request(HI, tools=[Tool("t", "", schema)], tool_choice="required")
    for option, request in (("response_format", Request(HI, json_schema=schema)), ("tools", forced)):
        with pytest.raises(OptionError, match=cause) as caught:
            reader_of(text, 2**20).read(request)
        assert caught.value.option == option


def test_a_deep_schema_within_the_limits_is_enforced(text):
    assert answer_with(text, Request(HI, json_schema=chain(100)), '{"a": {"a": {}}}').text == '{"a": {"a": {}}}'


@pytest.mark.parametrize(
    ("idle", "value"),
    [
        ({"type": "object", "propertyNames": {"type": "string"}, "unevaluatedProperties": {}}, '{"k": 1}'),
        ({"type": "string", "format": "password", "uniqueItems": True, "deprecated": True}, '"a"'),
        ({"uniqueItems": False, "minContains": 2, "dependentRequired": {"a": []}}, "[1, 1]"),
        ({"if": {"const": 1}, "not": False}, "1"),
        ({"anyOf": [{"not": {}}, {"type": "null"}]}, "null"),
        ({"properties": {"format": {"const": {"format": "path"}}}}, '{"format": {"format": "path"}}'),
    ],
)
def test_keywords_that_forbid_nothing_are_accepted(text, idle, value):
    assert answer_with(text, Request(HI, json_schema={"items": idle}), f"[{value}]").text == f"[{value}]"


@pytest.mark.parametrize("strict", [{"propertyNames": {"maxLength": 1}}, {"if": {}, "then": False}, {"contains": {}}])
def test_keywords_that_forbid_something_are_never_dropped(text, strict):
    with pytest.raises(OptionError, match=next(iter(strict))):
        reader_of(text).read(Request(HI, json_schema=strict))


def test_too_much_to_detokenize_is_refused(tmp_path):
    reader = reader_of(text_model(tmp_path, added=["=" * 200]))
    assert reader.detokenize([0, 258]) == "<s>" + "=" * 200
    for tokens, cause in (([5] * (2**20 + 1), "ids"), ([258] * 100_000, "characters")):
        with pytest.raises(OptionError, match=cause):
            reader.detokenize(tokens)


def test_a_requests_choices_share_their_preparation(text, monkeypatch):
    done = []
    for owner, name in ((ModelText, "encode"), (Sandbox, "render"), (grammar, "answer_grammar")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, **k: done.append(real) or real(*a, **k))
    chat, reader = list(HI), reader_of(text)
    request = Request(chat, Sampling(bad_words=("no",)), json_schema={"const": 12})
    first = reader.read(request)
    assert len(set(done)) == 3
    done.clear()
    second = reader.read(replace(request, sampling=replace(request.sampling, seed=1)))
    assert (done, second.tokens, second.rules.banned) == ([], first.tokens, first.rules.banned)

    first.rules.grammar.accept(text.encode("1", False)[0])
    assert (first.rules.grammar.allowed() != second.rules.grammar.allowed()).any()
    chat += HI
    assert len(reader.read(request).tokens) > len(first.tokens)


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_a_long_text_gets_the_same_tokens_one_window_at_a_time(smol_folder, tmp_path, monkeypatch, kind):
    folder = smol_folder
    if kind == "sentencepiece":
        train_sentencepiece(folder := tmp_path, **LLAMA_2)
    text, chance = ModelText(folder), random.Random(0)
    for module in (windows, model_text):
        monkeypatch.setattr(module, "WINDOW", 1024)
    monkeypatch.setattr(windows, "_OVERLAP", 400)
    monkeypatch.setattr(windows, "_EDGE", 64)
    parts = ["the model ", "12345", "\n", "  ", "猫", "🦙", "<|im_end|>", "</s>", "e\u0301", "l" * 90]
    mixed = ["".join(chance.choices(parts, k=400)) for _ in range(5)]
    for long in (*mixed, *(f"a {part * 4000}." for part in ("l", " ", "🦙", "1", "="))):
        assert text.encode(long) == text.tokenizer.encode(long).ids


def test_an_endless_run_of_broken_characters_streams_and_is_decoded_whole(text):
    lead, *rest = text.encode("猫", False)
    for count in range(60, 70):
        detokenizer, tokens = Detokenizer(text.decode), [lead] * (count + 64) + rest
        pieces = list(map(detokenizer.push, tokens))
        assert any(pieces[:64]) and "".join(pieces) + detokenizer.flush() == text.decode(tokens)
