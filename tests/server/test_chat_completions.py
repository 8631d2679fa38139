import openai
import pytest

from support.cli import FRANCE
from support.models import SMOL


@pytest.fixture
def client(strict_client):
    return strict_client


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
    options = {"max_tokens": 40, "extra_body": {"ignore_eos": True}}  # a few tokens may all come in one chunk
    whole = ask(client, **options)
    *chunks, last = ask(client, **options, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert len(chunks) > 1 and chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 40)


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
    choice = ask(client, max_tokens=200, logprobs=True, top_logprobs=2).choices[0]
    assert choice.finish_reason == "stop"
    scores = choice.logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores).decode() == choice.message.content
    for score in scores:
        best, second = score.top_logprobs
        assert best.token == score.token and second.logprob <= best.logprob == score.logprob <= 0


def test_the_bytes_of_part_of_a_character_are_given(client, server):
    [first, *_] = server.request("/tokenize", {"prompt": "猫"})[1]["tokens"]
    [score] = ask(client, max_tokens=1, logprobs=True, logit_bias={first: 100}).choices[0].logprobs.content
    assert score.bytes and "猫".encode().startswith(bytes(score.bytes))


def test_n_choices_differ_repeat_with_a_seed_and_count_their_prompt_once(client):
    options = {"n": 4, "temperature": 1.5, "seed": 7, "max_tokens": 5}
    whole, single = ask(client, "Tell a story.", **options), ask(client, "Tell a story.", max_tokens=1)
    with client.chat.completions.stream(
        model=SMOL, messages=[{"role": "user", "content": "Tell a story."}], **options
    ) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 4 and [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert [(c.message.role, c.message.content) for c in streamed.choices] == [("assistant", text) for text in texts]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (single.usage.prompt_tokens, 20)


def test_a_stream_is_framed_as_specified(server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": True}
    *pieces, summary, end = server.events("/v1/chat/completions", {**body, "stream_options": {"include_usage": True}})
    assert end == "[DONE]" and {piece["usage"] for piece in pieces} == {None}
    assert {piece["id"] for piece in pieces} == {summary["id"]}


def test_a_seed_repeats_a_sampled_answer(client):
    first, again, other = (ask(client, "Tell a story.", temperature=1.5, seed=seed).choices[0] for seed in (1, 1, 2))
    assert first == again != other


def test_options_that_ask_for_nothing_are_accepted(client):
    answer = ask(client, n=1, tools=[], tool_choice="none", response_format={"type": "text"}, stop=None, user="me")
    assert "Paris" in answer.choices[0].message.content


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("audio", {"voice": "alloy", "format": "wav"}),
        ("modalities", ["text", "audio"]),
        ("functions", [{"name": "add"}]),
        ("web_search_options", {}),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(client, name, value):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(client, **{name: value})
    assert (caught.value.param, caught.value.code) == (name, "unsupported_parameter")


@pytest.mark.parametrize(
    ("options", "param", "reason"),
    [
        ({"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}, "messages.0.content.0", "no image_url"),
        ({"content": None}, "messages.0", "needs content"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"presence_penalty": 3}, "presence_penalty", "from -2 to 2"),
        ({"n": 0}, "n", "greater than or equal to 1"),
    ],
)
def test_a_bad_chat_names_its_parameter(client, options, param, reason):
    with pytest.raises(openai.BadRequestError, match=reason) as caught:
        ask(client, **options)
    assert caught.value.param == param
