"""Each family's calls and reasoning: told from its template, read from its answers, and enforced when forced."""

import random
import re
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest

from llama_wizard.generation import Message, Request, Tool
from llama_wizard.providers.reference.text.calls.formats import FORMATS, UNTAUGHT
from llama_wizard.providers.reference.text.chat.template import ChatTemplate
from llama_wizard.providers.reference.text.constraints import grammar
from support.text_models import answer_with, calls_of, text_model

SAMPLES = Path(__file__).parents[3] / "shared/samples/chat-templates"
CHAT = [Message("user", "Hi")]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "days": {"$ref": "#/$defs/digit"},
        "fast": {"type": "boolean"},
        "mode": {"anyOf": [{"enum": ["1", "rail"]}, {"type": "null"}]},
        "stops": {
            "type": "array",
            "maxItems": 2,
            "items": {"type": "object", "properties": {"at": {"$ref": "#/$defs/digit"}}, "required": ["at"]},
        },
    },
    "required": ["city", "days"],
    "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}},
}
JOINED = {"allOf": [{"properties": {"a": {"const": 1}}, "required": ["a"]}, {"maxProperties": 1}]}
TOOLS = [Tool("trip", "Plans a trip.", SCHEMA), Tool("now")]
TRIP = ("trip", {"city": "7", "days": 3, "fast": True, "mode": "1", "stops": [{"at": 2}]})

TURNS = (
    "{% if tools %}OWN LIST {{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
EACH = "{% for k, v in f.arguments.items() %}"
GEMMA_VALUE = """{{ '<|"|>' + v + '<|"|>' if v is string else v }}"""
OWN_TEMPLATES = {
    "qwen-xml": "<tool_call>\n<function={{ f.name }}>\n"
    + EACH
    + "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "glm-4.7": "<tool_call>{{ f.name }}"
    + EACH
    + "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
    "gemma-4": "<|tool_call>call:{{ f.name + '{' }}" + EACH + "{{ k }}:" + GEMMA_VALUE + ",{% endfor %}}<tool_call|>",
    "lfm2": "<|tool_call_start|>[{{ f.name }}(" + EACH + "{{ k }}={{ v | tojson }},{% endfor %})]<|tool_call_end|>",
    "functionary": "{# ipython <|python_tag|> #}<function={{ f.name }}>{{ f.arguments | tojson }}</function>",
    "granite-3": "<|tool_call|>[{{ f | tojson }}]",
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.{{ f.name }}:0<|tool_call_argument_begin|>"
    "{{ '' + f.arguments }}<|tool_call_end|><|tool_calls_section_end|>",
}
HARMONY = (
    "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
    "{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}"
    "<|return|>{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

# A sample's name, its format, and its reasoning as the model writes it after the generation prompt.
REAL = [
    ("Apertus-8B-Instruct", "apertus", ""),
    ("ByteDance-Seed-OSS", "seed", "<seed:think>Hm.</seed:think>\n"),
    ("Cohere2MoE", "cohere", "Hm.<|END_THINKING|>"),
    ("GLM-4.6", "glm-4.5", "\n<think>Hm.</think>\n"),
    ("GLM-4.7-Flash", "glm-4.7", "Hm.</think>"),
    ("GigaChat3.1-10B-A1.8B", "gigachat", ""),
    ("LFM2.5-Instruct", "lfm2", "<think>Hm.</think>"),
    ("Mistral-Small-3.2-24B-Instruct-2506", "mistral-named", ""),
    ("Qwen-Qwen3-0.6B", "hermes", "<think>\nHm.\n</think>\n\n"),
    ("Qwen3.5-4B", "qwen-xml", "Hm.\n</think>\n\n"),
    ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "deepseek-r1", "Hm.</think>"),
    ("deepseek-ai-DeepSeek-V3.1", "deepseek-v3.1", "Hm.</think>"),
    ("deepseek-ai-DeepSeek-V3.2", "deepseek-v3.2", "Hm.</think>\n\n"),
    ("deepseek-ai-DeepSeek-V4", "deepseek-v4", "Hm.</think>\n\n"),
    ("fireworks-ai-llama-3-firefunction-v2", "firefunction", ""),
    ("glimmer_chat_template", "glimmer", " to=self<|message|>Hm.<|eom|><|start|>assistant to=trip<|message|>"),
    ("google-gemma-4-31B-it", "gemma-4", "<|channel>thought\nHm.\n<channel|>"),
    ("ibm-granite-granite-3.3-2B-Instruct", "granite-3", "<think>Hm.</think>"),
    ("meetkai-functionary-medium-v3.1", "functionary", ""),
    ("meta-llama-Llama-3.3-70B-Instruct", "llama-3", ""),
    ("mistralai-Ministral-3-14B-Reasoning-2512", "mistral-named", "[THINK]Hm.[/THINK]"),
    ("mistralai-Mistral-Nemo-Instruct-2407", "mistral", ""),
    ("moonshotai-Kimi-K2", "kimi", ""),
    ("nemotron35_chat_template", "qwen-xml", "Hm.</think>\n"),
    ("openai-gpt-oss-120b", "harmony", ANALYSIS),
    ("unsloth-Apriel-1.5", "apriel", "Here are my reasoning steps:\nHm.\n[BEGIN FINAL RESPONSE]\n"),
]


@pytest.fixture(autouse=True)
def _no_trial(monkeypatch):
    """These grammars are harmless, and a process for each would take most of the time."""
    monkeypatch.setattr(grammar, "is_safe_to_compile", lambda lark: True)


def marks_in(text):
    return list(dict.fromkeys(re.findall(r"\uff5cDSML\uff5c|<(?!/?\uff5cDSML)[^<>\s$=]+>|\[/?[A-Z_]+\]", text)))


def written(format, calls):
    text = format.write(calls)
    return text.removeprefix(format.opener) if format is FORMATS["harmony"] else text


def check_family(folder, template, name, thought, are_marks_special):
    format = FORMATS[name]
    marks = marks_in(f"{format.fixed_text} {thought} <|call|>") if are_marks_special else []
    text = text_model(folder, template, special=marks, added=[] if marks else marks_in(format.opener))
    assert replace(text.template().tool_style.format, between=None) == replace(format, between=None)
    calls = [TRIP] if format.between is None else [TRIP, ("now", {})]
    free = Request(CHAT, tools=TOOLS, template_options={"reasoning_effort": "high"})
    forced = replace(free, tool_choice="required")
    for request in (free, forced, replace(free, tools=[replace(TOOLS[0], strict=True), TOOLS[1]])):
        answer = answer_with(text, request, thought + written(format, calls))
        assert (answer.reasoning, answer.text, calls_of(answer)) == ("Hm." * bool(thought), "", calls)
    return text, forced


@pytest.mark.parametrize("are_marks_special", [True, False])
@pytest.mark.parametrize("name", [*OWN_TEMPLATES, "harmony"])
def test_a_forced_call_fits_its_schema_whatever_the_model_wants(tmp_path, name, are_marks_special):
    template = HARMONY if name == "harmony" else TURNS.replace("CALL", OWN_TEMPLATES[name])
    text, forced = check_family(tmp_path, template, name, ANALYSIS * (name == "harmony"), are_marks_special)
    chance = random.Random(0)
    start = written(FORMATS[name], [TRIP]).partition("trip")[0] + "trip"
    for schema in (SCHEMA, SCHEMA, SCHEMA, SCHEMA, JOINED):
        request = replace(forced, tools=[Tool("trip", "", schema)], parallel_tool_calls=False)
        answer = answer_with(text, request, start, chance)
        [(_, arguments)] = calls_of(answer)
        jsonschema.validate(arguments, schema)
        assert (answer.text, answer.finish_reason) == ("", "tool_calls")


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="The real templates are not here.")
@pytest.mark.parametrize(("sample", "name", "thought"), REAL, ids=[row[0] for row in REAL])
def test_a_real_templates_model_is_understood(tmp_path, sample, name, thought):
    check_family(tmp_path, (SAMPLES / f"{sample}.jinja").read_text(), name, thought, are_marks_special=True)


@pytest.mark.parametrize(
    "call",
    [
        "<tool_call>{{ f.name }} with {{ f.arguments }}</tool_call>",
        "<calls><function={{ f.name }}>{{ f.arguments | tojson }}</function></calls>",
        "[TOOL_CALLS]{{ f.name }}",
    ],
)
def test_a_format_that_cannot_be_read_is_not_taught_to_the_model(call):
    template = ChatTemplate(TURNS.replace("CALL", call), {}, lambda token: True)
    assert template.tool_style.format == UNTAUGHT
    prompt = template.render(CHAT, TOOLS).text
    assert "OWN LIST" not in prompt and "Plans a trip." in prompt and '<tool_call>\n{"name": "tool_name"' in prompt


@pytest.mark.parametrize(
    ("instructions", "token", "name"),
    [
        ('Write <tool_call>\n{"name": <name>, "arguments": <object>}', "<|python_tag|>", "hermes"),
        ("Write <tool_call>\n<function=NAME>", "", "qwen-xml"),
        ("Answer with <|tool_call|> and a list.", "", "granite-3"),
        ("", "<|tool_call_start|>", "lfm2"),
    ],
)
def test_a_template_that_writes_no_calls_is_told_by_its_example_or_a_token(instructions, token, name):
    source = TURNS.replace("CALL", "").replace("OWN LIST", instructions)
    assert ChatTemplate(source, {}, token.__eq__).tool_style.format == FORMATS[name]


@pytest.mark.parametrize(("opener", "closer"), [("<|channel>thought\n", "<channel|>"), ("<|muse|>", "<|say|>")])
def test_reasoning_is_marked_as_the_template_writes_it_back(tmp_path, opener, closer):
    thought = f"{{% if m.reasoning_content %}}{opener}{{{{ m.reasoning_content }}}}{closer}{{% endif %}}"
    text = text_model(tmp_path, TURNS.replace("{{ m.content }}", thought + "{{ m.content }}"), marks_in(thought))
    for request in (Request(CHAT), Request(CHAT, json_schema={"type": "integer"})):
        answer = answer_with(text, request, f"{opener}Hm.{closer}4")
        assert (answer.reasoning, answer.text, text.thinks) == ("Hm.", "4", True)


def test_marks_that_only_the_vocabulary_has_are_read_but_get_no_room_in_a_grammar(tmp_path):
    text = text_model(tmp_path, TURNS, added=["<think>", "</think>"])
    assert (answer_with(text, Request(CHAT), "<think>Hm.</think>4").reasoning, text.thinks) == ("Hm.", False)
    with pytest.raises(AssertionError, match="forbids '<think>"):
        answer_with(text, Request(CHAT, json_schema={}), "<think>Hm.</think>4")


def test_harmony_answers_in_its_final_channel_and_stops_at_the_end_of_a_call(tmp_path):
    text = text_model(tmp_path, HARMONY, marks_in(HARMONY))
    for request in (Request(CHAT), Request(CHAT, json_schema={"type": "integer"})):
        answer = answer_with(text, request, f"{ANALYSIS}<|channel|>final<|message|>4<|return|>more")
        assert (answer.reasoning, answer.text) == ("Hm.", "4")
    call = "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}<|call|>more"
    answer = answer_with(text, Request(CHAT, tools=TOOLS), call)
    assert (answer.text, calls_of(answer)) == ("", [("now", {})])
