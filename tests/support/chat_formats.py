"""Small chat templates with each family's marks and refusals, and a way to give one to a model."""

import shutil
from dataclasses import dataclass

from tokenizers import AddedToken, Tokenizer

_HERMES = """{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}
{% for m in messages %}{{ m.role }}: {{ m.content }}{% for call in m.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}{{ eos_token }}{% endfor %}assistant:"""
_LLAMA_3 = """{% if tools is not none %}Environment: ipython {{ tools | tojson }}{% endif %}
{% for m in messages %}{{ m.role }}: {% if 'tool_calls' in m %}
{% if m.tool_calls | length != 1 %}{{ raise_exception('one call a turn') }}{% endif %}
{"name": "{{ m.tool_calls[0].function.name }}", "parameters": {{ m.tool_calls[0].function.arguments | tojson }}}
{% else %}{{ m.content }}{% endif %}{{ eos_token }}{% endfor %}assistant:"""
_MISTRAL = """{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}
{% if call.id | length != 9 %}{{ raise_exception('nine letters') }}{% endif %}CALL{{ call.id }}{% endfor %}
{% if m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}{% endif %}{% endfor %}"""
_THINKS = "{% if enable_thinking is false %}<think></think>{% endif %}"


@dataclass(frozen=True)
class Family:
    template: str
    two_calls: str  # add(a=1, b=2) and now(), as its models write them
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()


_ADD, _NOW = '{"name": "add", "arguments": {"a": 1, "b": 2}}', '{"name": "now", "arguments": {}}'
_TAGGED = f"<tool_call>\n{_ADD}\n</tool_call>\n<tool_call>\n{_NOW}\n</tool_call>"
FAMILIES = {
    "hermes": Family(_HERMES, _TAGGED),
    "qwen": Family(_HERMES + _THINKS, _TAGGED, added=("<tool_call>", "</tool_call>", "<think>", "</think>")),
    "r1": Family(_HERMES + "<think>\n", _TAGGED),
    "llama3": Family(_LLAMA_3, f"<|python_tag|>{_ADD}; {_NOW}".replace("arguments", "parameters"), ("<|python_tag|>",)),
    "mistral": Family(
        _MISTRAL.replace("CALL", "[TOOL_CALLS] [{{ call.function | tojson }}]"),
        f"[TOOL_CALLS] [{_ADD}, {_NOW}]",
        ("[TOOL_CALLS]",),
    ),
    "mistral-small": Family(
        _MISTRAL.replace("CALL", "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"),
        '[TOOL_CALLS]add[ARGS]{"a": 1, "b": 2}[TOOL_CALLS]now[ARGS]{}',
        ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    ),
}


def as_family(model, folder, name):
    """A copy of a tiny model, whose vocabulary has room for the marks."""
    shutil.copytree(model, folder)
    family, tokenizer = FAMILIES[name], Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(family.special))
    tokenizer.add_tokens([AddedToken(mark, normalized=False) for mark in family.added])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(family.template)
    return folder
