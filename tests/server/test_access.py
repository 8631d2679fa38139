import openai
import pytest

from support.cli import llama
from support.serving import serving


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8321"}, 200),
        ({"Host": "[::1]:8321"}, 200),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_only_this_machines_names_are_answered(server, headers, status):
    assert server.request("/v1/models", **headers)[0] == status


def test_a_key_guards_all_but_health_and_is_never_written(tiny_llama, tmp_path):
    with serving(tmp_path, tiny_llama, "--api-key", "${env.TEST_KEY}", TEST_KEY="sk-hush") as server:
        with server.client("sk-hush") as client:
            assert client.completions.create(model="tiny-llama", prompt="Hi", max_tokens=1).usage.total_tokens == 4
        with server.client("sk-hus") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        assert server.request("/v1/models")[0] == 401
        assert server.request("/v1/models", Authorization="Bearer é")[0] == 401
        assert server.request("/health")[0] == 200
    assert not any(b"sk-hus" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("flags", "reason"), [(["--host", "0.0.0.0"], "Set api_key"), (["--api-key", "${env.TEST_KEY}"], "is not set")]
)
def test_the_server_never_starts_unguarded(tmp_path, flags, reason):
    assert reason in llama("serve", tmp_path, *flags, code=2).err
