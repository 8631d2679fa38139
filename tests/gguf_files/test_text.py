"""A GGUF's tokenizer, templates and end tokens, against llama.cpp's own cases and the tokenizers that it converts."""

import json
import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from llama_wizard.errors import BadInputError
from llama_wizard.generation import Message, Request, Sampling
from llama_wizard.gguf.header import read_header
from llama_wizard.gguf.pre_tokenizers import PRE_TOKENIZERS
from llama_wizard.gguf.text import check_vocabulary, text_files
from llama_wizard.providers.reference.text.detokenizer import Detokenizer
from llama_wizard.providers.reference.text.infill import with_suffix_in_prompt
from llama_wizard.providers.reference.text.model_text import ModelText
from support.other_apps import byte_metadata, text_of
from support.prompts import reader_of
from support.text_models import LLAMA_2, PROSE, answer_with, train_sentencepiece

SAMPLES = Path(__file__).parents[3] / "shared/samples/gguf-vocabularies"
PIECES = [*PROSE.split()[:100], *[" "] * 60, "   ", "\n", "\r\n", "\t", "'ll", "12345", "é", "日本語", "🦙", "?!"]
CHAT = [Message("user", "Hi")]
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}:"


def texts(*more):
    generator = random.Random(0)
    return [PROSE, *("".join(generator.choices([*PIECES, *more], k=generator.randint(1, 12))) for _ in range(200))]


def converted(folder, pre):
    """What llama.cpp's converter writes of a tokenizer.json, padded as for a larger embedding."""
    content = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token for token in content["added_tokens"]}
    ids = content["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    return byte_metadata(
        pre=pre,
        tokens=[*tokens, "[PAD1]"],
        token_type=[*(1 if token not in added else 3 if added[token]["special"] else 4 for token in tokens), 5],
        merges=[merge if isinstance(merge, str) else " ".join(merge) for merge in content["model"]["merges"]],
        bos_token_id=0,
        eos_token_id=0,
    )


def sentencepiece_metadata(model):
    ids = range(model.get_piece_size())
    kinds = {2: model.is_unknown, 3: model.is_control, 6: model.is_byte}
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [model.id_to_piece(id) for id in ids],
        "tokenizer.ggml.scores": [model.get_score(id) for id in ids],
        "tokenizer.ggml.token_type": [next((kind for kind, test in kinds.items() if test(id)), 1) for id in ids],
    }


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return train_sentencepiece(tmp_path_factory.mktemp("sentencepiece"), **LLAMA_2)


@pytest.mark.skipif(not SAMPLES.exists(), reason="The sample vocabularies are absent.")
@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "starcoder"])
def test_llama_cpps_vocabularies_tokenize_as_its_own_tests_expect(tmp_path, name):
    file = SAMPLES / f"ggml-vocab-{name}.gguf"
    text = text_of(tmp_path, read_header(file).metadata)
    cases = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    assert len(cases) > 40 and [text.encode(case, add_special_tokens=False) for case in cases] == expected
    assert list(map(text.decode, expected)) == cases


@pytest.mark.parametrize(("model", "pre"), [("smol_folder", "smollm"), ("pythia_folder", "olmo")])
def test_a_converted_tokenizer_gives_the_ids_of_the_original(tmp_path, request, model, pre):
    folder = request.getfixturevalue(model)
    ours, theirs = text_of(tmp_path, converted(folder, pre)), Tokenizer.from_file(str(folder / "tokenizer.json"))
    for case in texts("<|endoftext|>"):
        ids = theirs.encode(case).ids
        assert (ours.encode(case), ours.decode(ids)) == (ids, theirs.decode(ids))
    assert ours.decode([theirs.get_vocab_size()]) == ""
    assert ours.shares_vocabulary(ModelText(folder))
    assert not ours.shares_vocabulary(text_of(tmp_path / "other", byte_metadata()))


def test_sentencepiece_gives_the_ids_of_its_library(tmp_path, sentencepiece):
    text = text_of(tmp_path, sentencepiece_metadata(sentencepiece))
    for case in texts():
        assert text.encode(case) == sentencepiece.encode(case, add_bos=True)
    assert text.end_tokens == {sentencepiece.eos_id()}


def test_phi3s_marks_swallow_the_line_break_after_them(tmp_path, sentencepiece):
    text = text_of(tmp_path, sentencepiece_metadata(sentencepiece) | {"general.architecture": "phi3"})
    assert text.encode("</s>\nthe", add_special_tokens=False) == [2, *sentencepiece.encode("the")]


@pytest.mark.parametrize("labels", [{"model": "gemma4", "pre": None}, {"model": "llama", "pre": "gemma4"}])
def test_gemma4_merges_by_its_list_and_always_starts_with_its_token(tmp_path, labels):
    tokens = ["<eos>", "<bos>", "a", "b", "▁", "ab", "▁a", "<0xC3>", "<0xA9>", "<turn|>"]
    keys = {"tokens": tokens, "token_type": [3, 3] + [1] * 8, "merges": ["▁ a", "a b"], "add_bos_token": False}
    text = text_of(tmp_path, byte_metadata(**labels, **keys, bos_token_id=1, eos_token_id=0))
    assert text.encode("ab abé<turn|>") == [1, 5, 6, 3, 7, 8, 9]
    assert (text.decode([5, 6, 3, 7, 8, 9]), text.end_tokens) == ("ab abé", {0, 9})


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"pre": "gpt-2"}, "We|'|LL| iPhone|(|x|)| 12345"),
        ({"pre": "refact"}, "We|'|LL| iPhone|(|x|)| |1|2|3|4|5"),
        ({"pre": "llama-bpe"}, "We|'LL| iPhone|(x|)| |123|45"),
        ({"pre": "qwen2"}, "We|'LL| iPhone|(x|)| |1|2|3|4|5"),
        ({"pre": "tekken"}, "We|'LL| i|Phone|(x|)| |1|2|3|4|5"),
        ({"pre": "gpt-4o"}, "We'LL| i|Phone|(x|)| |123|45"),
        ({"pre": "qwen35"}, "cafe\u0301s| x"),
        ({"pre": "qwen2"}, "cafe|\u0301s| x"),
        ({"pre": "default"}, "We|'|LL| iPhone|(|x|)| |123|45"),
    ],
)
def test_each_pre_tokenizer_splits_its_own_way(tmp_path, keys, words):
    whole = words.replace("|", "")
    pieces = text_of(tmp_path, byte_metadata(**keys)).tokenizer.pre_tokenizer.pre_tokenize_str(whole)
    assert [whole[start:end] for _, (start, end) in pieces] == words.split("|")


def test_no_pre_tokenizer_loses_text(tmp_path):
    case = "".join(PIECES)
    for name in {rules: name for name, rules in PRE_TOKENIZERS.items()}.values():
        text = text_of(tmp_path, byte_metadata(pre=name))
        assert text.decode(text.encode(case)) == case


def test_a_missing_pre_tokenizer_is_said_unless_the_architecture_has_only_one(tmp_path):
    unnamed = byte_metadata(pre=None) | {"tokenizer.chat_template": TEMPLATE}
    assert "names no pre-tokenizer" in text_of(tmp_path, unnamed).warnings()[0]
    by_ollama = text_files(byte_metadata(pre="default") | {"general.architecture": "gptoss"}, "m")
    assert by_ollama == text_files(byte_metadata(pre="gpt-4o"), "m")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "kimi-k2"}, "m.gguf has the pre-tokenizer 'kimi-k2'"),
        ({"model": "bert"}, "m.gguf has the tokenizer 'bert'"),
        ({"model": None}, "m.gguf holds no tokenizer"),
        ({"pre": [1]}, "tokenizer.ggml.pre has the wrong type"),
    ],
)
def test_an_unknown_tokenizer_is_refused_by_name(keys, message):
    with pytest.raises(BadInputError, match=message):
        check_vocabulary(byte_metadata(**keys), "m.gguf")


def test_damaged_metadata_is_refused_or_still_tokenizes(tmp_path, sentencepiece):
    values = [
        None,
        "",
        "x",
        -1,
        2**40,
        0.5,
        True,
        [],
        [1],
        ["a", "a"],
        ["a"],
        [[1]],
        [2**40] * 700,
        [float("nan")] * 700,
    ]
    more = ["tokenizer.ggml.eos_token_ids", "tokenizer.ggml.add_bos_token", "general.sampling.top_k"]
    refused = 0
    for good in (byte_metadata(), sentencepiece_metadata(sentencepiece)):
        for key in [*good, *more, "general.sampling.temp", "tokenizer.chat_template"]:
            for value in values:
                try:
                    assert text_of(tmp_path, good | {key: value}).encode("a")
                except BadInputError as error:
                    assert "test.gguf" in str(error)
                    refused += 1
    assert refused > 100


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_grammars_and_streaming_work(tmp_path, sentencepiece, kind):
    metadata = byte_metadata() if kind == "bytes" else sentencepiece_metadata(sentencepiece)
    text = text_of(tmp_path, metadata | {"tokenizer.chat_template": TEMPLATE})
    for case in texts()[1:30]:
        stream = Detokenizer(text.decode)
        assert "".join(map(stream.push, text.encode(case))) + stream.flush() == case
    request = Request(CHAT, json_schema={"const": {"the city": "é 🦙"}})
    assert json.loads(answer_with(text, request, "no", random.Random(0)).text) == {"the city": "é 🦙"}


@pytest.mark.parametrize(
    ("special", "keys", "ends"),
    [
        (["<a>", "<b>", "<c>", "<d>"], {"eot_token_id": 259, "eom_token_id": 260, "eos_token_ids": [261, -1]}, "abc"),
        (["<|im_start|>", "<|im_end|>"], {}, ["|im_end|"]),
        (["<|end|>", "<|return|>", "<|call|>"], {"eot_token_id": 259}, ["|return|", "|call|"]),
    ],
)
def test_end_tokens(tmp_path, special, keys, ends):
    text = text_of(tmp_path, byte_metadata(*special, **keys))
    assert set(map(text.tokenizer.id_to_token, text.end_tokens)) == {f"<{end}>" for end in (*ends, "/s")}


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>"])
def test_a_chat_starts_with_one_start_token(tmp_path, start):
    text = text_of(tmp_path, byte_metadata(add_bos_token=True) | {"tokenizer.chat_template": start + TEMPLATE})
    reader = reader_of(text)
    assert reader.detokenize(reader.read(Request(CHAT)).tokens) == "<s>Hi:"


def test_named_templates_sampling_and_infill_come_from_the_file(tmp_path):
    metadata = byte_metadata("<P>", "<S>", "<M>", fim_pre_token_id=259, suffix_token_id=260, fim_mid_token_id=261) | {
        "tokenizer.chat_template": TEMPLATE,
        "tokenizer.chat_template.tool_use": "Tools. " + TEMPLATE,
        "tokenizer.chat_templates": ["tool_use"],
        "general.sampling.temp": 0.6000000238418579,
        "general.sampling.top_k": 20,
        "general.sampling.mirostat": 2,
    }
    text = text_of(tmp_path, metadata)
    assert text.template().render(CHAT).text == "Hi:"
    assert text.template(for_tools=True).render(CHAT).text == "Tools. Hi:"
    assert text.defaults == Sampling(temperature=0.6, top_k=20)
    assert text.warnings() == ["This model sets mirostat to 2, which llama-wizard can't apply."]
    assert with_suffix_in_prompt(Request("a", suffix="b"), text.added_tokens, text.infill_marks).prompt == "<P>a<S>b<M>"
