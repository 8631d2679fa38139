"""Tools, reasoning and schemas through the provider, in each family's format."""

import dataclasses
import json
import re
import shutil
from contextlib import closing

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from llama_wizard.errors import OptionError
from llama_wizard.generation import Message, Request, Sampling, Tool, ToolCall
from llama_wizard.providers.protocol import generate
from llama_wizard.providers.reference import provider as provider_module
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.text.chat.template import ChatTemplate
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.providers.registry import start_provider
from llama_wizard.server.order import join_chunks
from support.chat_formats import FAMILIES, as_family
from support.models import edit_json
from support.prompts import prompt_ids
from support.text_models import calls_of

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
TERMS = {"properties": {"a": DIGIT, "b": {"$ref": "#/$defs/digit"}}, "required": ["a", "b"], "$defs": {"digit": DIGIT}}
TOOLS = [Tool("add", "Adds two digits.", TERMS), Tool("now")]
STRICT = [dataclasses.replace(tool, strict=True) for tool in TOOLS]
BOTH_CALLS = [("add", {"a": 1, "b": 2}), ("now", {})]
CHAT = [Message("user", "Hi")]
THOUGHT = {"qwen": "<think>\nHm.\n</think>\n\n", "r1": "Hm.\n</think>\n\n"}


class Puppet:
    """A real provider whose model wants to write a given text, and otherwise has random whims."""

    def __init__(self, name, folder):
        self.name, self.folder, self.script = name, folder, []
        self.whims = np.random.default_rng(0)

    def forward(self, batch):
        logits = self.whims.normal(size=(len(batch.output_rows), 263)).astype(np.float32)
        if len(logits) and self.script:
            logits[:, self.script.pop(0)] = 50
        return logits

    def answer(self, text="", sampling=None, **options):
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        self.script = tokenizer.encode(text, add_special_tokens=False).ids
        sampling = Sampling(**{"temperature": 0, "max_tokens": 300, **(sampling or {})})
        return join_chunks(list(generate(self.provider, Request(CHAT, sampling, **options))))

    def says(self, text, **options):
        return self.answer(THOUGHT.get(self.name, "") + text, **options)


@pytest.fixture(scope="module", params=FAMILIES)
def puppet(request, tiny_llama, tmp_path_factory):
    puppet = Puppet(request.param, as_family(tiny_llama, tmp_path_factory.mktemp("family") / "model", request.param))
    assemble = provider_module.assemble

    def assemble_puppet(*arguments):
        parts = assemble(*arguments)
        return dataclasses.replace(parts, loaded=dataclasses.replace(parts.loaded, forward=puppet.forward))

    edit_json(puppet.folder / "config.json", max_position_embeddings=2048)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(provider_module, "assemble", assemble_puppet)
        puppet.provider = start_provider(
            ReferenceConfig(model=str(puppet.folder), speculation="none", max_batch_size=3)
        )
    with closing(puppet.provider):
        yield puppet


def test_a_model_may_call_tools_or_answer(puppet):
    answer = puppet.says(FAMILIES[puppet.name].two_calls + "</s>", tools=TOOLS)
    assert (answer.text, calls_of(answer), answer.finish_reason) == ("", BOTH_CALLS, "tool_calls")
    assert answer.reasoning == ("Hm." if puppet.name in THOUGHT else "")
    assert len({call.id for call in answer.tool_calls}) == 2
    for tools in (TOOLS, STRICT):
        answer = puppet.says("No need {}.</s>", tools=tools)
        assert (answer.text, answer.tool_calls, answer.finish_reason) == ("No need {}.", (), "stop")


@pytest.mark.parametrize("options", [{"tools": TOOLS, "tool_choice": "required"}, {"tools": STRICT}])
def test_the_grammar_lets_a_family_write_in_its_own_way(puppet, options):
    text, expected = FAMILIES[puppet.name].two_calls, BOTH_CALLS
    if puppet.name == "llama3":  # its template takes one call a turn
        text, expected = text.partition(";")[0], expected[:1]
    answer = puppet.says(text + "</s>", **options)
    assert (answer.text, calls_of(answer)) == ("", expected)


def test_a_forced_call_may_carry_the_id_that_its_family_writes(puppet):
    text = FAMILIES[puppet.name].two_calls.partition(";")[0]
    if puppet.name == "mistral":
        text = text.replace("}}", '}, "id": "a1B2c3D4e"}')
    text = text.replace("[ARGS]", "[CALL_ID]a1B2c3D4e[ARGS]")
    answer = puppet.says(text + "</s>", tools=TOOLS, tool_choice="required")
    assert calls_of(answer) == BOTH_CALLS[: 1 if puppet.name == "llama3" else 2]


def test_special_tokens_that_start_no_call_stay_out_of_the_text(puppet):
    marks = FAMILIES[puppet.name].special
    assert puppet.says("".join(marks) + "print(1)</s>", tools=TOOLS).text == "print(1)"


def test_a_forced_call_fits_its_schema_whatever_the_model_wants(puppet):
    for _ in range(8):
        answer = puppet.says("I refuse.</s>", tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
        [(name, arguments)] = calls_of(answer)
        jsonschema.validate(arguments, TERMS if name == "add" else {"maxProperties": 0})
        assert (answer.text, answer.finish_reason) == ("", "tool_calls")


def test_a_strict_tool_is_held_to_its_schema_once_the_model_calls_it(puppet):
    text = FAMILIES[puppet.name].two_calls.partition("1")[0] + '"one"}}</s>'
    [(name, arguments)] = calls_of(puppet.says(text, tools=STRICT, parallel_tool_calls=False))
    assert name == "add"
    jsonschema.validate(arguments, TERMS)


def test_a_schema_binds_the_answer_and_not_the_reasoning(puppet):
    answer = puppet.says("Sure!", json_schema={"type": "object", **TERMS})
    jsonschema.validate(json.loads(answer.text), TERMS)
    assert (answer.reasoning, answer.finish_reason) == ("Hm." if puppet.name in THOUGHT else "", "stop")


def test_a_string_may_escape_any_character(puppet):
    answer = puppet.says(json.dumps({"a": "é 猫 😀"}) + "</s>", json_schema={"properties": {"a": {"type": "string"}}})
    assert json.loads(answer.text) == {"a": "é 猫 😀"}


def test_every_beam_fits_the_schema(puppet):
    answer = puppet.says("", sampling={"beam_width": 3, "length_penalty": 0}, json_schema={"enum": ["ab", "ac", "d"]})
    assert len(answer.runners_up) == 2
    for beam in (answer, *answer.runners_up):
        assert beam.finish_reason == "length" or json.loads(beam.text) in ("ab", "ac", "d")


def test_a_stop_string_is_looked_for_only_after_the_reasoning(puppet):
    answer = puppet.says("Four. Five", sampling={"stop": "."})
    assert (answer.text, answer.finish_reason) == ("Four", "stop")
    assert (answer.usage.reasoning_tokens > 0) == (puppet.name in THOUGHT)


def test_calls_and_their_results_reach_the_template(puppet):
    calls = (ToolCall("call_first", "add", '{"a": 1, "b": 2}'), ToolCall("call_second", "now", ""))
    chat = [*CHAT, Message("assistant", "", calls), *(Message("tool", "RESULT", (), call.id) for call in calls)]
    prompt = puppet.provider.detokenize(puppet.provider.tokenize(Request(chat, tools=TOOLS)))
    assert prompt.count('{"a": 1, "b": 2}') == prompt.count("Adds two digits.") == 1
    assert prompt.count("RESULT") - prompt.count("RESULTS") == 2
    assert "You can call these tools" not in prompt


def test_results_are_placed_by_their_ids(puppet):
    calls = (ToolCall("1", "first_call", "{}"), ToolCall("2", "second_call", "{}"))
    results = [Message("tool", "second_result", (), "2"), Message("tool", "first_result", (), "1")]
    tokens = puppet.provider.tokenize(Request([*CHAT, Message("assistant", "", calls), *results]))
    expected = ["first_call", "second_call", "first_result", "second_result"]
    shown = re.findall("|".join(expected), puppet.provider.detokenize(tokens))
    assert shown == (sorted(expected) if puppet.name == "llama3" else expected)


def test_messages_of_one_role_are_joined_only_for_a_template_that_refuses_them():
    lenient = "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    check = "{% if loop.previtem and loop.previtem.role == m.role %}{{ raise_exception('alternate') }}{% endif %}"
    strict = ChatTemplate(lenient.replace("<", check + "<"), {})
    chat = [Message("system", "a"), Message("system", "b"), Message("user", "c"), Message("user", "d")]
    assert ChatTemplate(lenient, {}).render(chat).text == "<a><b><c><d>"
    assert strict.render(chat).text == "<a\n\nb><c\n\nd>"
    chat = [*CHAT, Message("assistant", "", (ToolCall("1", "now", ""),)), Message("tool", "noon", (), "1"), *CHAT]
    assert strict.render(chat).text.endswith("{}}\n</tool_call>><<tool_response>\nnoon\n</tool_response>\n\nHi>")


def test_a_template_takes_only_the_settings_that_it_has(puppet):
    def ask(**options):
        return puppet.answer("Four</s>", template_options=options)

    for options in ({"verbosity": "high"}, {"messages": []}):
        with pytest.raises(OptionError, match=next(iter(options))):
            ask(**options)
    if puppet.name == "r1":
        with pytest.raises(OptionError, match="enable_thinking"):
            ask(enable_thinking=False)
    else:
        assert ask(enable_thinking=False).text == "Four"


def test_a_template_without_tools_is_told_of_them_in_text(tiny_llama):
    calls = (ToolCall("1", "add", '{"a": 1}'), ToolCall("2", "now", "{}"))
    chat = [*CHAT, Message("assistant", "", calls), *(Message("tool", call.id, (), call.id) for call in calls)]
    user, assistant, results, _ = ModelText(tiny_llama).template().render(chat, TOOLS).text.split("</s>\n")
    assert "Adds two digits." in user and user.endswith("\n\nHi")
    assert assistant.startswith('assistant: <tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>')
    assert results == "user: <tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>"


def test_a_prompt_with_tools_has_the_ids_that_transformers_gives(tiny_llama, tmp_path):
    from transformers import AutoTokenizer

    folder = as_family(tiny_llama, tmp_path / "model", "qwen")
    tools = [
        {"type": "function", "function": {"name": "add", "description": TOOLS[0].description, "parameters": TERMS}}
    ]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template([{"role": "user", "content": "Hi"}], tools)
    assert prompt_ids(folder, CHAT, tools=TOOLS[:1]) == expected.input_ids


def test_a_schema_holds_with_a_tokenizer_whose_spaces_belong_to_words(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    pieces = ["<s>", "</s>", "▁", "{", "▁{", '"', '▁"', *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "{"), ("▁", '"')], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(pieces[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    schema = {"type": "object", "properties": {"a b": {"enum": ["x 猫", "y"]}}, "required": ["a b"]}
    with closing(start_provider(ReferenceConfig(model=str(folder)))) as provider:
        for seed in range(8):
            chunks = generate(provider, Request(CHAT, Sampling(temperature=5, seed=seed), json_schema=schema))
            jsonschema.validate(json.loads("".join(chunk.text for chunk in chunks)), schema)
