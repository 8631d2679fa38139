import re

import openai
import pytest

from llama_wizard import __version__
from support.models import SMOL


def test_health(server):
    assert server.request("/health") == (200, {"status": "ok"})


def test_the_model_is_listed_and_answers_to_its_other_names(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(SMOL, 8192)]
    for name in (SMOL, "smollm2:135m", "smollm2-135m-instruct"):
        assert client.models.retrieve(name).id == SMOL


def test_the_models_card_tells_what_runs_it(client):
    details = client.models.retrieve(SMOL).llama_wizard
    assert (details["device"], details["max_batch_size"], details["has_chat_template"]) == ("cpu", 3, True)
    assert "fp8" in details["summary"] and details["memory_bytes"] > 100e6


def test_llama_stacks_client_finds_health_version_model_and_chat(server):
    import httpx
    from llama_stack_client import LlamaStackClient

    url, messages = f"http://127.0.0.1:{server.port}", [{"role": "user", "content": "What is the capital of France?"}]
    with LlamaStackClient(base_url=url, http_client=httpx.Client(trust_env=False), max_retries=0) as client:
        assert (client.inspect.health().status, client.inspect.version().version) == ("OK", __version__)
        assert SMOL in str(client.models.list())
        answer = client.chat.completions.create(model=SMOL, messages=messages, temperature=0, max_tokens=8)
        assert "Paris" in answer.choices[0].message.content


def test_tokens_are_those_that_a_completion_counts_and_go_back_to_their_text(server, client):
    messages = [{"role": "user", "content": "Héllo 猫"}]
    _, chat = server.request("/tokenize", {"model": SMOL, "messages": messages})
    used = client.chat.completions.create(model=SMOL, messages=messages, max_tokens=1).usage.prompt_tokens
    assert (chat["count"], len(chat["tokens"]), chat["max_model_len"]) == (used, used, 8192)
    text = server.request("/detokenize", {"tokens": chat["tokens"]})[1]["prompt"]
    assert text.endswith("Héllo 猫<|im_end|>\n<|im_start|>assistant\n")
    assert server.request("/tokenize", {"prompt": text, "add_special_tokens": False})[1] == chat


def test_metrics_count_what_was_served_and_the_log_never_has_a_prompt(server, client):
    before = server.wait_for(answers_under_way=0)
    usage = client.completions.create(model=SMOL, prompt="Confidential: 1, 2,", max_tokens=3, temperature=0).usage
    assert server.request("/v1/completions", {"prompt": "Confidential", "n": "Confidential"})[0] == 400
    after = server.wait_for(kv_blocks_used=0, requests_running=0, requests_waiting=0, kv_blocks=3 * 8192 / 32)
    growth = {name: after[name] - before[name] for name in before}
    assert (growth["prompt_tokens_total"], growth["generated_tokens_total"]) == (usage.prompt_tokens, 3)
    assert growth["answers_total length"] == growth["time_to_first_token_seconds_count"] == 1
    assert growth["time_to_first_token_seconds_sum"] > 0 and growth["answer_tokens_per_second_sum"] > 0
    log = server.log.read_text()
    assert re.search(r"^[\d-]{10}T[\d:+-]+ POST /v1/completions 200 .* generated=3 time=", log, re.MULTILINE)
    assert "Confidential" not in log


def test_another_model_is_not_answered_by_ours(client):
    with pytest.raises(openai.NotFoundError, match=SMOL) as caught:
        client.completions.create(model="gpt-4", prompt="Hi")
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/absent", None, 404),
        ("/v1/completions", None, 405),
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b"[" * 100_000, 400),
        ("/v1/completions", b'{"prompt": "a", "metadata": {"a": ' + b"[" * 63 + b"]" * 63 + b"}}", 400),
        ("/v1/completions", b'{"prompt": "a", "model": "~nobody/\\u0000"}', 404),
        ("/tokenize", b"{}", 400),
        ("/detokenize", b'{"tokens": [-1]}', 400),
        ("/v1/completions", b'{"prompt": "\xff"}', 400),
        ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("/v1/chat/completions", b'{"messages": []}', 400),
        ("/v1/chat/completions", b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', 400),
        ("/v1/completions", b" " * (8 * 2**20 + 1), 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_every_refusal_has_the_shape_of_an_openai_error(server, path, body, status):
    answered, content = server.request(path, body)
    assert (answered, content["error"]["type"]) == (status, "invalid_request_error")


def test_a_body_is_refused_by_its_stated_length_or_as_it_grows(server):
    assert server.request("/v1/completions", b"", **{"Content-Length": str(2**40)})[0] == 413
    assert server.request("/v1/completions", (b" " * 2**20 for _ in range(9)))[0] == 413
