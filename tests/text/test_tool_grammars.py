"""A tool's own grammar holds its input in each notation that models write calls in."""

import json

import pytest

from llama_wizard.generation import Message, Request, Tool
from llama_wizard.providers.reference.text.calls.formats import FORMATS
from support.text_models import answer_with, calls_of, text_model

INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
LINES = 'start: line+ "end"\nline: "+" /.*/ LF\n%import common.LF'
TURNS = (
    "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
EACH = "{% for k, v in f.arguments.items() %}"
CALLS = {
    "hermes": "<tool_call>\n{{ f | tojson }}\n</tool_call>",
    "qwen-xml": "<tool_call>\n<function={{ f.name }}>\n"
    + EACH
    + "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "gemma-4": "<|tool_call>call:{{ f.name + '{' }}"
    + EACH
    + """{{ k }}:{{ '<|"|>' + v + '<|"|>' if v is string else v }},{% endfor %}}<tool_call|>""",
    "lfm2": "<|tool_call_start|>[{{ f.name }}(" + EACH + "{{ k }}={{ v | tojson }},{% endfor %})]<|tool_call_end|>",
}


@pytest.mark.parametrize("name", CALLS)
def test_a_fitting_input_is_kept_and_any_other_is_forbidden(tmp_path, name):
    def call(grammar, wanted):
        request = Request([Message("user", "Hi")], tools=[Tool("edit", "", INPUT, True, grammar)])
        script = FORMATS[name].write([("edit", {"input": wanted})])
        [(_, arguments)] = calls_of(answer_with(text, request, script))
        return arguments["input"]

    text = text_model(tmp_path, TURNS.replace("CALL", CALLS[name]), special=['<|"|>'])
    for grammar, wanted in [
        (LINES, '+say("a\\n")\n+\nend'),
        (r"start: /[\s\S]+/", "any\ntext"),
        ('start: "[" start* "]"', "[[][]]"),
        ("start: /.+/", json.dumps("quoted")),
    ]:
        assert call(grammar, wanted) == wanted
    with pytest.raises(AssertionError, match="grammar forbids"):
        call(LINES, "+a\nb\nend")
