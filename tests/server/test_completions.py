import math
from contextlib import closing

import openai
import pytest
from tokenizers import Tokenizer

from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.registry import start_provider
from support.models import SMOL
from support.serving import serving_provider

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


@pytest.fixture(scope="module")
def tiny_server(tiny_llama):
    config = ReferenceConfig(model=str(tiny_llama), max_seq_len=512, threads=1)
    with closing(start_provider(config)) as provider, serving_provider(provider) as server:
        yield server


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


def test_choices_that_share_an_echo_equal_those_that_score_it_alone(client):
    options = {"echo": True, "logprobs": 1, "max_tokens": 2, "temperature": 1.5}
    shared = complete(client, [DAYS, "1, 2,"], n=2, seed=5, **options)
    alone = [complete(client, prompt, seed=seed, **options) for prompt in (DAYS, "1, 2,") for seed in (5, 6)]
    for choice, [expected] in zip(shared.choices, (each.choices for each in alone), strict=True):
        assert (choice.text, choice.logprobs.text_offset) == (expected.text, expected.logprobs.text_offset)
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.logprobs.token_logprobs[1:], abs=0.01)
    assert shared.usage.prompt_tokens == alone[0].usage.prompt_tokens + alone[2].usage.prompt_tokens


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


def test_offsets_hold_across_characters_of_several_tokens(client):
    echoed = complete(client, "a 🦙猫 b", echo=True, logprobs=0, max_tokens=0).choices[0]
    assert (echoed.logprobs.tokens[-1], echoed.logprobs.text_offset[-1]) == (" b", 4)


def test_each_prompt_gets_n_choices_in_order(client):
    answer = complete(client, [DAYS, "1, 2, 3, 4,"], max_tokens=2, n=2)
    assert [choice.text for choice in answer.choices] == [" Thursday,", " Thursday,", " 5", " 5"]
    assert answer.usage.prompt_tokens == complete(client, [DAYS, "1, 2, 3, 4,"], max_tokens=0).usage.prompt_tokens


def test_best_of_returns_the_likeliest_of_its_tries(client):
    options = {"prompt": "Once", "temperature": 1, "seed": 3, "max_tokens": 3}
    tries, best = complete(client, n=3, logprobs=0, **options).choices, complete(client, best_of=3, **options)
    assert [choice.text for choice in best.choices] == [max(tries, key=lambda c: c.cumulative_logprob).text]
    assert (best.choices[0].logprobs, best.usage.completion_tokens) == (None, 9)
    assert [c.cumulative_logprob for c in tries] == pytest.approx([sum(c.logprobs.token_logprobs) for c in tries])


def test_tokens_can_be_banned_favoured_or_made_the_end(client, tokenizer):
    [thursday], [comma], [cat] = (tokenizer.encode(text).ids for text in (" Thursday", ",", " cat"))
    assert "Thursday" not in complete(client, extra_body={"bad_words": ["Thursday"]}).choices[0].text
    assert "Thursday" not in complete(client, logit_bias={thursday: -100}).choices[0].text
    assert complete(client, logit_bias={cat: 100}, max_tokens=2).choices[0].text == " cat cat"
    assert both_ways(client, extra_body={"stop_token_ids": [comma]}) == (" Thursday", "stop")


def test_min_tokens_puts_off_an_end_token_and_a_stop_string(client):
    eager = complete(client, logit_bias={2: 100}, extra_body={"min_tokens": 3})
    assert (eager.choices[0].text, eager.usage.completion_tokens) == (" Thursday, Friday", 4)
    assert both_ways(client, stop=",", extra_body={"min_tokens": 2}) == (" Thursday, Friday", "stop")


def test_beams_come_best_first_streamed_or_not(client):
    options = {"prompt": "The best", "n": 3, "max_tokens": 4, "extra_body": {"beam_width": 3}}
    answer = complete(client, **options)
    totals = [choice.cumulative_logprob for choice in answer.choices]
    assert totals == sorted(set(totals), reverse=True) and answer.usage.completion_tokens == 12
    assert [chunk.choices[0] for chunk in complete(client, stream=True, **options)] == answer.choices


def test_a_beam_ends_at_a_stop_string(client):
    assert both_ways(client, stop="Friday", extra_body={"beam_width": 2, "length_penalty": 0}) == (
        " Thursday, ",
        "stop",
    )


@pytest.mark.parametrize("max_tokens", [-1, 65_535, 10**40])
def test_max_tokens_is_a_ceiling_and_the_context_ends_the_answer(tiny_server, max_tokens):
    body = {"prompt": [50] * 500, "max_tokens": max_tokens, "ignore_eos": True}
    _, answer = tiny_server.request("/v1/completions", body)
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == ("length", 512)


def test_tokenizing_has_a_limit_of_its_own(tiny_server, monkeypatch):
    monkeypatch.setattr("llama_wizard.providers.reference.text.prompts.MOST_TOKENIZED", 1000)
    assert [tiny_server.request("/tokenize", {"prompt": "a" * length})[0] for length in (900, 1100)] == [200, 400]


def test_a_huge_prompt_is_refused_by_its_start(client):
    with pytest.raises(openai.BadRequestError, match=r"8192.*has at least \d+ tokens"):
        complete(client, "word " * 1_500_000)


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_is_refused_with_both_counts(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"maximum context length is 8192.*9000 tokens") as caught:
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
        ({"prompt": [1, "a"]}, "prompt.0.1: "),
        ({"prompt": ["a"] * 257}, "at most 256"),
        ({"prompt": ["a"] * 3, "n": 100}, "300 answers"),
        ({"n": 129}, "n: .*128"),
        ({"n": 3, "best_of": 2}, "best_of is less"),
        ({"best_of": 2, "stream": True}, "best_of can.*t be streamed"),
        ({"stop": ["a"] * 65}, "stop: .*at most 64"),
        ({"suffix": "end"}, "suffix needs a model"),
        ({"logit_bias": {"49152": 1}}, "logit_bias has token id 49152"),
        ({"logit_bias": {"x": 1}}, "logit_bias.x: "),
        ({"extra_body": {"stop_token_ids": [-2]}}, "stop_token_ids has token id -2"),
        ({"extra_body": {"min_tokens": 7}}, "min_tokens is 7"),
        ({"extra_body": {"beam_width": 4}}, "raise max_batch_size"),
        ({"extra_body": {"beam_width": 2, "top_p": 0.5}}, "use top_p"),
        ({"extra_body": {"beam_width": 2}, "n": 3}, "only 2 beams"),
        ({"temperature": -1}, "temperature is -1"),
        ({"max_tokens": "many"}, "max_tokens: "),
        ({"max_tokens": -2}, "max_tokens is -2"),
        ({"logprobs": 99}, "from 0 to 20"),
        ({"prompt": [5] * 400, "echo": True, "logprobs": 20, "n": 128}, "would score 400 tokens.*372"),
        ({"prompt": " a" * 400, "echo": True, "logprobs": 20, "n": 128}, "would score 400 tokens.*372"),
    ],
)
def test_a_bad_value_is_named(client, options, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        complete(client, **options)
