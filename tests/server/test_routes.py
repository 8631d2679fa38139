import openai
import pytest

from support.models import SMOL


def test_health(server):
    assert server.request("/health") == (200, {"status": "ok"})


def test_the_model_is_listed_and_answers_to_its_other_names(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(SMOL, 8192)]
    for name in (SMOL, "smollm2:135m", "smollm2-135m-instruct"):
        assert client.models.retrieve(name).id == SMOL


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
        ("/v1/completions", b'{"prompt": "\xff"}', 400),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400),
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
