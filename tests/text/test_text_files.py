"""All of a model's text files count, and an adapter's lie over them."""

import json

import pytest

from llama_wizard import text_files
from llama_wizard.generation import Message, Request, Sampling
from llama_wizard.providers.reference.text.files import write_text_files
from llama_wizard.providers.reference.text.model_text import ModelText
from support.models import edit_json
from support.prompts import prompt_ids
from support.text_models import answer_with, text_model

HI = [Message("user", "Hi")]
MINE = "mine {{ messages[0].content }}"


@pytest.fixture
def folder(tmp_path):
    text_model(tmp_path / "model")
    return tmp_path / "model"


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", "\ufeff" + MINE),
        ("chat_template.json", {"chat_template": MINE}),
        ("processor_config.json", {"chat_template": MINE}),
        ("additional_chat_templates/default.jinja", MINE),
        ("tokenizer_config.json", {"chat_template": [{"name": "default", "template": MINE}]}),
    ],
)
def test_a_template_is_downloaded_and_read_wherever_it_is(folder, name, content):
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert "no chat template" in ModelText(folder).warnings()[0]
    write(folder / name, content)
    text = ModelText(folder)
    assert (text.decode(prompt_ids(folder, HI)), text.warnings()) == ("mine Hi", [])
    assert text_files.to_download([name, "README.md", "additional_chat_templates/../x.jinja"]) == [name]


def test_a_broken_template_is_named_at_start_up_and_leaves_completions_working(folder):
    write(folder / "chat_template.jinja", "{% if")
    text = ModelText(folder)
    assert "not valid Jinja" in text.warnings()[0]
    assert answer_with(text, Request("a"), "b").text == "b"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": {"258": {"content": "<|new|>", "special": True}}}),
        ("tokenizer_config.json", {"additional_special_tokens": ["<|new|>"]}),
        ("tokenizer_config.json", {"extra_special_tokens": {"image_token": "<|new|>"}}),
        ("special_tokens_map.json", {"pad_token": {"content": "<|new|>"}}),
        ("added_tokens.json", {"<|new|>": 258}),
    ],
)
def test_a_token_named_only_in_a_side_file_is_added_as_transformers_adds_it(folder, name, settings):
    from transformers import AutoTokenizer

    if (folder / name).exists():
        edit_json(folder / name, **settings)
    else:
        write(folder / name, settings)
    ids, theirs = prompt_ids(folder, "a<|new|>"), AutoTokenizer.from_pretrained(folder)
    assert ids == theirs("a<|new|>").input_ids and ids[-1] == 258
    assert ModelText(folder).decode(ids) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("turn", "ends"),
    [
        ("<|who|>{{ m.content }}<|over|>\n", {"<|over|>"}),
        ("<|who|>{{ m.content }}", {"<|who|>"}),
        ("{{ m.content }}<|END_TEXT|><|over|>", {"<|over|>"}),
        ("{{ m.content }}\nUser<|over|>", set()),
    ],
)
def test_the_token_that_the_template_ends_an_answer_with_is_an_end_token(tmp_path, turn, ends):
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    text = text_model(tmp_path, template, ["<|who|>", "<|over|>", "<|END_TEXT|>"], ["User"])
    assert set(map(text.token_text, text.end_tokens)) == {"</s>", *ends}


def test_the_models_stop_strings_end_an_answer(tmp_path):
    write(tmp_path / "generation_config.json", {"stop_strings": ["\nQ:", "<|over|>"]})
    text = text_model(tmp_path, special=["<|over|>"])
    for script in ("4\nQ: more", "4<|over|>more", "4! more"):
        assert answer_with(text, Request(HI, Sampling(stop=("!",))), script).text == "4"


def test_an_adapters_files_lie_over_the_bases_and_are_written_so(folder, tmp_path):
    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    write(folder / "generation_config.json", {"eos_token_id": 7, "top_k": 5, "top_p": 0.5})
    write(folder / "additional_chat_templates/tool_use.jinja", "the base's")
    text_model(adapter, "{{ bos_token }}Q: {{ messages[0].content }}<|new|>", ["<|new|>"])
    (adapter / "tokenizer_config.json").unlink()
    write(adapter / "special_tokens_map.json", {"eos_token": "<|new|>"})
    write(adapter / "generation_config.json", {"eos_token_id": [8], "top_k": 9})
    merged.mkdir()
    write_text_files(folder, adapter, merged)
    for text in (ModelText(folder, adapter), ModelText(merged)):
        assert text.template(for_tools=True).render(HI).text == "<s>Q: Hi<|new|>"
        assert (text.encode("<|new|>", False), text.end_tokens) == ([258], {7, 8, 258})
        assert (text.defaults.top_k, text.defaults.top_p) == (9, 0.5)


def test_an_adapter_with_no_text_files_changes_nothing(folder, tmp_path):
    plain, adapted = ModelText(folder), ModelText(folder, tmp_path)
    assert adapted.template().render(HI) == plain.template().render(HI)
    assert adapted.end_tokens == plain.end_tokens
