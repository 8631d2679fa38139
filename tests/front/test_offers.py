"""What a front offers and refuses, and how other commands find it."""

import shutil
import signal
import subprocess
import sys

import pytest

from llama_wizard.distributions import store
from llama_wizard.distributions.run import servers
from llama_wizard.distributions.run.servers import Origin
from llama_wizard.distributions.targets import resolve_target
from llama_wizard.errors import UserError
from llama_wizard.model_names import resolve_model
from llama_wizard.wizard.actions import front_client, offers, services
from llama_wizard.wizard.actions.hosting import ThisHost, describe
from support.cli import environment, llama
from support.distributions import remote_file

# `llama`, with this Python's environment standing for a built one.
AS_IF_BUILT = """
import sys, types
from llama_wizard.distributions.run import launching
from llama_wizard.wizard.actions import building
from llama_wizard.wizard.cli import main
building.ready_build = lambda _: types.SimpleNamespace(image=None, folder=None)
launching.python_in = lambda _: sys.executable
main()
"""


def test_describing_a_model_never_asks_the_hub(tiny_llama, monkeypatch):
    absent, present = resolve_target("org/absent", {}), resolve_target(str(tiny_llama), {})
    monkeypatch.setattr("llama_wizard.hub.fetch_task", lambda *_: pytest.fail("It asked the Hub."))
    assert describe(absent).summary == "not loaded"
    assert describe(present).max_seq_len > 0


def test_a_distributions_key_is_never_dropped(tiny_llama):
    store.save(resolve_target(str(tiny_llama), {"name": "secret", "api_key": "${env.MY_KEY}"}))
    assert "--api-key" in llama("start", "secret", tiny_llama, "--port", 0, code=2).err
    notes = []
    assert not offers.offered([], {}, notes.append) and "--api-key" in notes[0]
    assert list(offers.offered([], {"api_key": "${env.FRONT_KEY}"}, notes.append)) == ["secret"]


def test_one_node_of_several_is_never_loaded(tiny_llama, monkeypatch):
    store.save(resolve_target(str(tiny_llama), {"name": "node", "provider": "vllm"}))
    monkeypatch.setattr("llama_wizard.providers.vllm.config.VllmConfig.starts_alone", False)
    notes = []
    assert not offers.offered([], {}, notes.append) and "several nodes" in notes[0]
    host = ThisHost(Origin(["node", str(tiny_llama)], {}))
    with pytest.raises(UserError, match="several nodes"):
        host.plan(host.offers()[0], [])


def test_a_folder_that_another_hides_gets_a_notice(tmp_path, tiny_llama, monkeypatch):
    twin = shutil.copytree(tiny_llama, tmp_path / "other" / tiny_llama.name)
    monkeypatch.setattr(offers, "_models_on_disk", lambda: [str(tiny_llama), str(twin)])
    notes = []
    assert len(offers.offered([], {}, notes.append)) == 1 and f"{twin} is not offered" in notes[0]


def test_stop_unloads_by_alias(monkeypatch):
    listed = resolve_model("smollm2:135m")
    monkeypatch.setattr(front_client, "unload", lambda *names: listed if listed in names else None)
    assert "Unloaded" in llama("stop", "smollm2:135m").err


def test_connect_passes_over_a_model_that_embeds(tmp_path, tiny_llama, monkeypatch):
    embedder = str(shutil.copytree(tiny_llama, tmp_path / "embedder"))
    store.save(resolve_target(embedder, {"name": "a-vectors"}))
    store.save(resolve_target(str(tiny_llama), {"name": "chat"}))
    monkeypatch.setattr("llama_wizard.hub.find_task", lambda model, _: "embed" if model == embedder else None)
    assert 'model = "chat"' in llama("connect", "codex").out
    assert "to embed with" in llama("connect", "codex", "a-vectors", code=2).err


def test_a_service_gets_dockers_address_but_no_password(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "ssh://me@box:22")
    assert services._copied_variables()["DOCKER_HOST"] == "ssh://me@box:22"
    monkeypatch.setenv("DOCKER_HOST", "ssh://me:sesame@box")
    assert "DOCKER_HOST" not in services._copied_variables()


def test_an_origin_is_read_back_from_its_arguments():
    origin = Origin(["a", "/b c"], {"api_key": "${env.KEY}", "prefix_cache": False, "compile": True, "host": "a=b"})
    assert Origin.from_arguments(origin.arguments()) == origin


@pytest.mark.slow
def test_a_front_with_damaged_records_is_still_found(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    llama("start", "--port", 0)
    started = servers.find(store.FRONT)
    try:
        for path in store.server_records(store.FRONT):
            path.write_text("{")
        found = servers.find(store.FRONT)
        assert found.is_front and (found.pid, found.url) == (started.pid, started.url)
        assert "Stopped" in llama("stop").err and not started.is_alive()
    finally:
        started.stop()


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_a_foreground_server_in_a_built_environment_keeps_no_log_file(tmp_path, upstream, ending):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    command = [sys.executable, "-c", AS_IF_BUILT, "serve", remote_file(tmp_path, upstream, "venv"), "--port", "0"]
    variables = environment() | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as serve:
        try:
            seen = []
            assert any(seen.append(line) or line.startswith("Serving") for line in serve.stderr), "".join(seen)
            server = servers.find("demo")
            front_client.cards(server)
            assert not list(scratch.rglob("log"))
        finally:
            serve.send_signal(ending)
        assert "Traceback" not in serve.stderr.read()
    assert not server.is_alive()
    assert serve.returncode == 0 or ending == signal.SIGINT
