import openai
import pytest

from support.cli import FRANCE
from support.models import SMOL


def ask(client, content=FRANCE, **options):
    options = {"model": SMOL, "temperature": 0, "max_tokens": 12, **options}
    return client.chat.completions.create(messages=[{"role": "user", "content": content}], **options)


def test_an_answer_has_its_text_reason_and_counts(client, smol_folder):
    from transformers import AutoTokenizer

    answer = ask(client, max_tokens=200)
    [choice] = answer.choices
    assert choice.message.content.startswith("The capital of France is Paris")
    assert (answer.object, choice.message.role, choice.finish_reason) == ("chat.completion", "assistant", "stop")
    tokenizer = AutoTokenizer.from_pretrained(smol_folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": FRANCE}], add_generation_prompt=True)
    assert answer.usage.prompt_tokens == len(prompt["input_ids"])
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + answer.usage.completion_tokens


def test_a_stream_joins_to_the_whole_answer(client):
    whole = ask(client, max_tokens=6)
    *chunks, last = ask(client, max_tokens=6, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert len(chunks) > 1 and chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 6)


def test_an_answer_can_be_sent_back_and_its_turn_is_reused(client):
    first = ask(client, [{"type": "text", "text": FRANCE}])
    messages = [
        {"role": "user", "content": FRANCE},
        first.choices[0].message.model_dump(),
        {"role": "user", "content": "And of Italy?"},
    ]
    second = client.chat.completions.create(model=SMOL, messages=messages, temperature=0, max_completion_tokens=12)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= 16


def test_logprobs_spell_the_answer(client):
    choice = ask(client, max_tokens=4, logprobs=True, top_logprobs=2).choices[0]
    scores = choice.logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores).decode() == choice.message.content
    for score in scores:
        best, second = score.top_logprobs
        assert best.token == score.token and second.logprob <= best.logprob == score.logprob <= 0


def test_a_seed_repeats_a_sampled_answer(client):
    first, again, other = (ask(client, "Tell a story.", temperature=1.5, seed=seed).choices[0] for seed in (1, 1, 2))
    assert first == again != other


def test_options_that_ask_for_nothing_are_accepted(client):
    answer = ask(client, n=1, tools=[], tool_choice="none", response_format={"type": "text"}, stop=None, user="me")
    assert "Paris" in answer.choices[0].message.content


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 2),
        ("logit_bias", {"1": 5}),
        ("response_format", {"type": "json_object"}),
        ("tools", [{"type": "function", "function": {"name": "add"}}]),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(client, name, value):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(client, **{name: value})
    assert (caught.value.param, caught.value.code) == (name, "unsupported_parameter")
