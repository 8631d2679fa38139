import math

import openai
import pytest
from tokenizers import Tokenizer

from support.models import SMOL

DAYS = "Sunday, Monday, Tuesday, Wednesday,"


def complete(client, prompt=DAYS, **options):
    return client.completions.create(model=SMOL, prompt=prompt, **{"temperature": 0, "max_tokens": 6, **options})


def both_ways(client, prompt=DAYS, **options):
    choice = complete(client, prompt, **options).choices[0]
    chunks = [chunk.choices[0] for chunk in complete(client, prompt, stream=True, **options)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert chunks[-1].finish_reason == choice.finish_reason
    return choice.text, choice.finish_reason


@pytest.fixture(scope="module")
def tokenizer(smol_folder):
    return Tokenizer.from_file(str(smol_folder / "tokenizer.json"))


def test_text_and_token_ids_continue_alike(client, tokenizer):
    assert both_ways(client, max_tokens=3) == (" Thursday, Friday", "length")
    assert both_ways(client, tokenizer.encode(DAYS).ids, max_tokens=3) == (" Thursday, Friday", "length")


def test_a_batch_of_prompts_keeps_its_order(client):
    answer = complete(client, [DAYS, "1, 2, 3, 4,", "January, February, March, April,"], max_tokens=2)
    assert [(choice.index, choice.text) for choice in answer.choices] == [(0, " Thursday,"), (1, " 5"), (2, " May,")]
    assert answer.usage.completion_tokens == 6


def test_echo_scores_the_prompt_as_generation_scored_it(client, tokenizer):
    generated = complete(client, logprobs=1, max_tokens=3).choices[0]
    text = DAYS + generated.text
    echoed = complete(client, tokenizer.encode(text).ids, echo=True, logprobs=1, max_tokens=0).choices[0]
    scores = echoed.logprobs
    assert echoed.text == "".join(scores.tokens) == text
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert scores.token_logprobs[-3:] == pytest.approx(generated.logprobs.token_logprobs, abs=0.05)
    assert math.exp(scores.token_logprobs[-3]) > 0.3
    assert all(text.startswith(token, offset) for token, offset in zip(scores.tokens, scores.text_offset, strict=True))


def test_echo_puts_the_prompt_first(client):
    assert both_ways(client, echo=True, max_tokens=1)[0] == f"{DAYS} Thursday"


def test_a_stop_string_that_spans_tokens_never_leaks(client):
    assert both_ways(client, stop="day, Fri") == (" Thurs", "stop")


def test_a_stop_string_that_only_begins_is_released(client):
    assert both_ways(client, stop=["day, Sun", "Friday!"], max_tokens=3) == (" Thursday, Friday", "length")


@pytest.mark.parametrize("character", ["🦙", "猫"])
def test_characters_of_several_tokens_stream_whole(client, tokenizer, character):
    tokens = len(tokenizer.encode(character).ids)
    assert tokens > 1
    assert both_ways(client, character * 12, max_tokens=3 * tokens)[0] == character * 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_is_refused_with_both_counts(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"9000 tokens.*8192") as caught:
        complete(client, [100] * 9000, stream=stream)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": [10**9]}, "ids run from 0 to 49151"),
        ({"prompt": [-1]}, "token id -1"),
        ({"prompt": 5}, "prompt: "),
        ({"temperature": -1}, "temperature is -1"),
        ({"max_tokens": "many"}, "max_tokens: "),
        ({"max_tokens": 10**400}, "max_tokens"),
        ({"logprobs": 99}, "from 0 to 20"),
        ({"stop": ""}, "stop: "),
    ],
)
def test_a_bad_value_is_named(client, options, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        complete(client, **options)
