"""Every message reaches the model, whatever its template is strict about."""

import json
import random
from pathlib import Path

import pytest

from llama_wizard.errors import OptionError
from llama_wizard.generation import Message, Request, Sampling, Tool, ToolCall
from llama_wizard.providers.reference.text.chat import sandbox
from llama_wizard.providers.reference.text.chat.template import ChatTemplate
from support.prompts import reader_of
from support.text_models import answer_with, text_model

SAMPLES = sorted((Path(__file__).parents[3] / "shared/samples/chat-templates").glob("*.jinja"))
TOOLS = [Tool("look", "Looks up.", {"type": "object", "properties": {"q": {"type": "string"}}})]
HI = [Message("user", "Hi")]

CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}" + CALLS + "{% endfor %}"
REFUSE = "{{ raise_exception('no') }}"
STRICT = {
    "no system": "{% for m in messages if m.role == 'system' %}" + REFUSE + "{% endfor %}" + TURNS,
    "system first": "{% for m in messages[1:] if m.role == 'system' %}" + REFUSE + "{% endfor %}" + TURNS,
    "skips late system": TURNS.replace("messages %}", "messages %}{% if loop.first or m.role != 'system' %}").replace(
        CALLS, CALLS + "{% endif %}"
    ),
    "alternates": "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}" + REFUSE + "{% endif %}{% endfor %}" + TURNS,
    "content or calls": TURNS.replace("{{ m.content }}", "{{ '' if m.tool_calls else m.content }}"),
    "two roles": "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content | tojson }}{% endfor %}",
    "nothing empty": "{% for m in messages if not m.content and not m.tool_calls %}" + REFUSE + "{% endfor %}" + TURNS,
}


def random_chat(chance):
    """Any order of roles that OpenAI takes, and the words that must arrive."""
    chat, words = [], []

    def word():
        words.append(f"Word{len(words)}z")
        return words[-1]

    for kind in [*chance.choices(["system", "developer", "user", "assistant", "calls", "empty"], k=5), "last"]:
        if kind == "calls" or (kind == "last" and chance.random() < 0.3):
            count = chance.randint(1, 2)
            calls = tuple(ToolCall(f"call_{len(words)}", "look", json.dumps({"q": word()})) for _ in range(count))
            chat.append(Message("assistant", word() if chance.random() < 0.5 else "", calls, reasoning="Hm."))
            chat += [Message("tool", word(), tool_call_id=call.id) for call in calls]
        else:
            chat.append(Message("assistant", "") if kind == "empty" else Message(kind.replace("last", "user"), word()))
    return chat, words


def check_nothing_is_lost(source, rounds):
    template, chance = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}), random.Random(source)
    for _ in range(rounds):
        chat, words = random_chat(chance)
        tools = chance.choice([TOOLS, ()])
        prompt = template.render(chat, tools).text
        assert [word for word in [*words, *(tool.description for tool in tools)] if word not in prompt] == [], chat
        assert "tracer" not in prompt


@pytest.mark.parametrize("name", STRICT)
def test_a_strict_template_gets_every_message(name):
    check_nothing_is_lost(STRICT[name], 25)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_a_real_template_gets_every_message(sample):
    check_nothing_is_lost(sample.read_text(), 4)


LATE = [Message("system", "a"), Message("user", "b"), Message("assistant", "c"), Message("system", "d"), *HI]
CALL = ToolCall("1", "look", "{}")
WRITTEN = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'


@pytest.mark.parametrize(
    ("source", "chat", "prompt"),
    [
        (TURNS, LATE, "<system>a<user>b<assistant>c<system>d<user>Hi"),
        (STRICT["skips late system"], LATE, "<system>a<user>b<assistant>c<user>d<user>Hi"),
        (STRICT["system first"], [LATE[0], *LATE[3:]], "<system>a\n\nd<user>Hi"),
        (STRICT["alternates"], [LATE[2], *HI], "<user>Hello.<assistant>c<user>Hi"),
        (
            STRICT["alternates"],
            [*HI, Message("assistant", "", (CALL,)), *HI, Message("tool", "r", tool_call_id="1")],
            f"<user>Hi<assistant>{WRITTEN}<tool>r<assistant>OK.<user>Hi",
        ),
    ],
)
def test_a_chat_is_changed_no_more_than_its_template_needs(source, chat, prompt):
    assert ChatTemplate(source, {}).render(chat).text == prompt


def test_a_template_that_would_drop_a_message_whatever_is_done_refuses_the_chat():
    with pytest.raises(OptionError, match="leaves out a message of role user"):
        ChatTemplate("{{ messages[-1].content }}", {}).render(LATE[1:3] + HI)


def test_tools_that_the_template_fails_on_are_described_in_text():
    source = "{% for t in tools or [] %}{{ t.function.name + t.function.parameters.required[0] }}{% endfor %}" + TURNS
    assert "You can call these tools" in ChatTemplate(source, {}).render(HI, TOOLS).text


CLOSED = (
    "{% for m in messages %}{{ m.role }}: {{ m.content FILTER }}</s>{% endfor %}{{ 'A:' if add_generation_prompt }}"
)


@pytest.mark.parametrize(("filter", "end"), [("", "It is "), ("| trim", "It is")])
def test_the_final_message_is_continued(tmp_path, filter, end):
    text = text_model(tmp_path, CLOSED.replace("FILTER", filter))
    request = Request([*HI, Message("assistant", "It is ")], continue_final_message=True)
    assert text.tokenizer.decode(reader_of(text).read(request).tokens, False) == f"user: Hi</s>assistant: {end}"
    assert answer_with(text, request, " four.").text == " four."
    with pytest.raises(OptionError, match="ends with the assistant's text"):
        reader_of(text).read(Request(HI, continue_final_message=True))


def test_reasoning_that_the_final_message_began_is_continued(tmp_path):
    text = text_model(tmp_path, CLOSED.replace("FILTER", ""), added=["<think>", "</think>"])
    request = Request([*HI, Message("assistant", "<think>So")], continue_final_message=True)
    answer = answer_with(text, request, ", hm.</think>4")
    assert (answer.reasoning, answer.text) == (", hm.", "4")


ONLY_TWO = "{% if reasoning_effort not in ('none', 'high') %}" + REFUSE + "{% endif %}{{ reasoning_effort }}"


@pytest.mark.parametrize(
    ("source", "options", "shown"),
    [
        ("", {"reasoning_effort": "high"}, ""),
        ("", {"enable_thinking": True}, ""),
        ("{{ enable_thinking }}", {"reasoning_effort": "low"}, "True"),
        ("{{ enable_thinking }}", {"reasoning_effort": "none"}, "False"),
        ("{{ enable_thinking }}", {"reasoning_effort": "low", "enable_thinking": False}, "False"),
        ("{{ thinking }}", {"enable_thinking": True}, "True"),
        ("{{ reasoning_effort }}", {"reasoning_effort": "low"}, "low"),
        (ONLY_TWO, {"reasoning_effort": "low"}, "high"),
        (ONLY_TWO, {"enable_thinking": False}, "none"),
    ],
)
def test_the_wish_to_think_reaches_whatever_switch_the_template_has(source, options, shown):
    assert ChatTemplate(source + TURNS, {}).render(HI, options=options).text == f"{shown}<user>Hi"


def test_half_an_emoji_becomes_the_replacement_character(tmp_path):
    text, half = text_model(tmp_path, TURNS), "a\ud83c"
    sampling = Sampling(stop=(half + "!",), bad_words=(half,))
    request = Request([Message("user", half)], sampling, tools=[Tool("t", half)], json_schema={"const": half})
    assert text.decode(reader_of(text).read(request).tokens).count("a\ufffd") == 2
    assert answer_with(text, request, '"a\ufffd"').text == '"a\ufffd"'
    assert answer_with(text, Request(half, echo=True), "").text == "a\ufffd"


@pytest.mark.parametrize(
    ("source", "limit", "cause"),
    [
        (
            "{% for a in messages %}{% for b in messages if a.role == b.content %}{% endfor %}{% endfor %}",
            0.05,
            "seconds",
        ),
        ("{% for m in messages %}{{ m.content * 10000 }}{% endfor %}", 5, "characters"),
    ],
)
def test_a_template_is_stopped_when_a_chat_costs_too_much(monkeypatch, source, limit, cause):
    monkeypatch.setattr(sandbox, "MOST_SECONDS", limit)
    with pytest.raises(OptionError, match=cause):
        ChatTemplate(source + TURNS, {}).render(HI * 5000)
