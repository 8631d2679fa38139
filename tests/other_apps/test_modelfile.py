"""What an Ollama model's template, system prompt, messages and parameters do to a request."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from llama_wizard.errors import OptionError
from llama_wizard.generation import Message, Request, Sampling
from llama_wizard.other_apps.go_template import UntranslatableError, translate
from llama_wizard.other_apps.ollama import read_model
from llama_wizard.providers.reference.text.chat.template import ChatTemplate
from support.go_templates import CALLING, CASES, CHAT, TOOL
from support.other_apps import byte_metadata, text_of, write_ollama_model
from support.prompts import reader_of
from support.text_models import answer_with, calls_of

GEMMA4 = Path(__file__).parents[3] / "shared/samples/chat-templates/google-gemma-4-31B-it.jinja"
JINJA = "{% for m in messages %}{{ '\\n' + m.role }}: {{ m.content + eos_token }}{% endfor %}{{ '\\nanswer:' }}"
HI = [Message("user", "Hi")]


@pytest.fixture
def text_with(tmp_path):
    def make(jinja=JINJA, metadata=None, **layers):
        model = read_model(write_ollama_model(tmp_path, "test", b"GGUF", **layers))
        return text_of(tmp_path / "text", (metadata or byte_metadata()) | {"tokenizer.chat_template": jinja}, model)

    return make


def prompt_of(text, chat, **options):
    reader = reader_of(text)
    request = Request(chat, **options)
    assert reader.tokenize(request, True) == reader.read(request).tokens
    return reader.detokenize(reader.read(request).tokens)


@pytest.mark.parametrize("name", CASES)
def test_a_go_template_gives_ollamas_prompt(name):
    source, chat, tools, prompt = CASES[name]
    assert ChatTemplate(translate(source).jinja, {}).render(chat, tools).text == prompt


def test_a_broken_go_template_is_refused_or_becomes_valid_jinja():
    generator = random.Random(0)
    pieces = ["{{", "}}", "(", ")", '"', "`", "$", ".", "|", ":=", ",", "-", "\\", "{{ end }}", "{{ else }}", " ", ""]
    translated = 0
    for _ in range(300):
        source = generator.choice(list(CASES.values()))[0]
        at = generator.randrange(len(source))
        source = source[:at] + generator.choice(pieces) + source[at + generator.randrange(3) :]
        try:
            jinja = translate(source).jinja
        except UntranslatableError:
            continue
        translated += 1
        if translated % 3 == 0:  # compiling is slow
            assert ChatTemplate(jinja, {}).fault is None, source
    assert 50 < translated < 250


def test_the_system_prompt_is_a_default_and_the_messages_open_every_chat(text_with):
    opening = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}]
    text = text_with(system="{{ Be Mario }}", messages=opening)
    rest = "</s>\nuser: Who?</s>\nassistant: Me.</s>\nuser: Hi</s>\nanswer:"
    assert prompt_of(text, HI) == "\nsystem: {{ Be Mario }}" + rest
    assert prompt_of(text, [Message("system", "Be Luigi"), *HI]) == "\nsystem: Be Luigi" + rest
    assert prompt_of(text, "Hi") == "Hi"


def test_parameters_are_defaults_over_the_ggufs(text_with):
    params = {"temperature": 0, "repeat_penalty": 1.1, "presence_penalty": 1.5, "seed": 7, "num_predict": 9}
    params |= {"stop": ["END"], "num_ctx": 4096, "top_p": 3, "typical_p": 0.5, "tfs_z": 1}
    text = text_with(
        metadata=byte_metadata() | {"general.sampling.temp": 1.0, "general.sampling.top_k": 5}, params=params
    )
    expected = Sampling(temperature=0, top_k=5, repetition_penalty=1.1, presence_penalty=1.5, seed=7, stop=("END",))
    reader = reader_of(text)
    assert reader.read(Request(HI)).sampling == replace(expected, max_tokens=9)
    for own in ({"max_tokens": 20, "temperature": 2}, {"max_tokens": 30, "min_tokens": 30}):
        assert reader.read(Request(HI, Sampling(**own))).sampling == replace(expected, **own)
    assert reader.read(Request(HI, Sampling(min_tokens=30))).sampling.max_tokens == 30
    assert [warning.split()[3] for warning in text.warnings()] == ["typical_p", "top_p"]
    unlimited = text_with(params={"num_predict": -1, "seed": -1})
    assert (unlimited.defaults, unlimited.warnings()) == (Sampling(temperature=0.7), [])


@pytest.mark.parametrize(
    ("jinja", "template", "prompt"),
    [
        (JINJA, "{{ .Prompt }}", "<s>\nuser: Hi</s>\nanswer:"),
        (JINJA, "user: {{ .Prompt }}</s>{{ if .Tools }}Call one.{{ end }} answer:", "<s>\nuser: Hi</s>\nanswer:"),
        (JINJA, "user: In French, {{ .Prompt }} answer:", "<s>user: In French, Hi answer:"),
        (None, "Q: {{ .Prompt }} A: {{ .Response }}</s><s>", "<s>Q: Hi A: "),
        (None, "<s>Q: {{ .Prompt }} A:", "<s>Q: Hi A:"),
    ],
)
def test_the_modelfiles_template_is_used_where_it_says_something_else(text_with, jinja, template, prompt):
    text = text_with(jinja, byte_metadata(add_bos_token=True), template=template)
    assert (prompt_of(text, HI), text.warnings()) == (prompt, [])


def test_a_format_that_we_lack_is_never_replaced_silently(text_with):
    template = "{{ urlquery .Prompt }}"
    assert "'urlquery'. The GGUF's own template is used." in text_with(template=template).warnings()[0]
    for layers, cause in (({"template": template}, "urlquery"), ({"config": {"renderer": "cogito"}}, "cogito")):
        text = text_with(None, **layers)
        assert text.warnings()[0].endswith("Chats will be refused.") and prompt_of(text, "Hi") == "Hi"
        with pytest.raises(OptionError, match=cause):
            prompt_of(text, HI)
    assert "no chat template" in text_with(None, template="{{ .Prompt }}").warnings()[0]


def test_gemma4_chats_calls_and_reasons_without_a_template_in_its_file(text_with):
    layers = {"config": {"renderer": "gemma4"}, "template": "{{ .Prompt }}"}
    small = text_with(None, byte_metadata() | {"gemma4.embedding_length_per_layer_input": 256}, **layers)
    assert prompt_of(small, HI) == "<s><|turn>user\nHi<turn|>\n<|turn>model\n"
    large = text_with(None, byte_metadata("<turn|>"), **layers)
    assert prompt_of(large, HI) == prompt_of(small, HI) + "<|channel>thought\n<channel|>"
    request = Request(HI, tools=[TOOL], template_options={"enable_thinking": True})
    answer = answer_with(large, request, "<|channel>thought\nHm.<channel|><|tool_call>call:add{b:2}<tool_call|><turn|>")
    assert (answer.reasoning, calls_of(answer)) == ("Hm.", [("add", {"b": 2})])


@pytest.mark.skipif(not GEMMA4.exists(), reason="The sample templates are absent.")
def test_our_gemma4_template_writes_what_googles_does(text_with):
    ours, theirs = (text_with(jinja, config={"renderer": "gemma4-large"}) for jinja in (None, GEMMA4.read_text()))
    stops = {"type": "array", "description": "Where.", "items": {"type": "string"}}
    trip = replace(TOOL, name="trip", parameters={"type": "object", "properties": {"stops": stops}})
    reasoned = [CALLING[0], replace(CALLING[1], reasoning="Hm."), CALLING[2]]
    for chat in (HI, CHAT, reasoned, [*reasoned, *CHAT[2:]]):
        for tools in ([], [TOOL, trip]):
            for thinks in (False, True):
                options = {"tools": tools, "template_options": {"enable_thinking": thinks}}
                assert prompt_of(ours, chat, **options) == prompt_of(theirs, chat, **options)
