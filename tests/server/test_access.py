import openai
import pytest

from llama_wizard.providers.coercion import ConfigError, coerce
from llama_wizard.server.config import ServerConfig
from support.cli import llama
from support.serving import Parrot, serving, serving_provider

KEY = {"Authorization": "Bearer sk-hush"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8321"}, 200),
        ({"Host": "[::1]:8321"}, 200),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Host": "host.docker.internal:8321"}, 200),
        ({"Host": "llm.localhost", "Origin": "http://app.localhost:3000"}, 200),
        ({"Origin": "http://host.docker.internal"}, 403),
        ({"Host": "localhost.other.example"}, 403),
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
        assert [server.request("/v1/models", **{"X-Api-Key": key})[0] for key in ("sk-hush", "sk-hus")] == [200, 401]
        assert server.request("/health")[0] == 200
    assert not any(b"sk-hus" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("flags", "reason"), [(["--host", "0.0.0.0"], "Set api_key"), (["--api-key", "${env.TEST_KEY}"], "is not set")]
)
def test_the_server_never_starts_unguarded(tmp_path, flags, reason):
    assert reason in llama("serve", tmp_path, *flags, code=2).err


def test_every_route_but_liveness_needs_the_key():
    paths = [
        "/v1/models",
        "/v1/version",
        "/metrics",
        "/v2/health/ready",
        "/v2/models/demo/ready",
        "/v1/openai/v1/models",
    ]
    with serving_provider(Parrot(), "sk-hush") as server:
        for path in paths:
            assert (server.fetch(path)[0].status, server.fetch(path, **KEY)[0].status) == (401, 200)
        for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize", "/v2/models/demo/generate"):
            assert server.request(path, {})[0] == 401
        for path in ("/health", "/v1/health", "/v2/health/live"):
            assert server.request(path, Host="pod.example")[0] == 200


@pytest.mark.parametrize(
    ("settings", "statuses"),
    [
        ({}, [200, 403, 403]),
        ({"allowed_hosts": "LLM.example:443, ::2"}, [200, 200, 403]),
        ({"host": "0.0.0.0"}, [200, 200, 200]),
        ({"host": "0.0.0.0", "allowed_hosts": ["llm.example"]}, [200, 200, 403]),
        ({"allowed_hosts": "*"}, [200, 200, 200]),
    ],
)
def test_host_is_checked_on_loopback_or_when_hosts_are_listed(settings, statuses):
    with serving_provider(Parrot(), "sk-hush", **settings) as server:
        hosts = ("localhost", "llm.example:8443", "other.example")
        assert [server.request("/v1/models", Host=host, **KEY)[0] for host in hosts] == statuses
        assert server.request("/v1/models", Origin="https://other.example", **KEY)[0] == 403


def test_a_listed_page_can_call_the_server_and_read_its_errors():
    page = "https://app.example"
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-trace"}

    def allowed(origin, *arguments, **headers):
        response, _ = server.fetch("/v1/completions", *arguments, Origin=origin, **headers)
        return response.status, response.getheader("access-control-allow-origin")

    with serving_provider(Parrot(), "sk-hush", allowed_origins="HTTPS://app.example:443/") as server:
        assert allowed(page, None, "OPTIONS", **preflight) == (200, page)
        assert allowed(page, {"prompt": "a", "stream": True}, **KEY) == (200, page)
        assert allowed(page, {"prompt": "a"}) == (401, page)
        assert allowed(f"{page}.other.example", None, "OPTIONS", **preflight) == (400, None)
        assert allowed("http://app.example", {"prompt": "a"}, **KEY) == (403, None)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"allowed_origins": "app.example"}, "not an origin"),
        ({"allowed_origins": "https://app.example/chat"}, "not an origin"),
        ({"allowed_hosts": "https://llm.example"}, "not an address"),
        ({"allowed_hosts": 5}, "Give a list"),
        ({"allowed_origins": "*"}, "set api_key first"),
        ({"allowed_hosts": ["*"]}, "set api_key first"),
    ],
)
def test_a_bad_allowance_is_explained(settings, reason):
    with pytest.raises(ConfigError, match=reason):
        coerce(ServerConfig, settings)
