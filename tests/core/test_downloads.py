"""Hashes, resuming, retries, repairs and proxies, in this process, against a fake Hub and a cache of its own."""

import select
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
from huggingface_hub import constants

from llama_wizard import hub
from llama_wizard.hub import fetching
from support.cli import llama
from support.fake_hub import COMMIT, hash_of

pytestmark = pytest.mark.usefixtures("hub_in_process")

MODEL, WEIGHTS = "acme/tiny", "model.safetensors"


@pytest.fixture
def files(fake_hub):
    return fake_hub.models[MODEL]


@pytest.fixture
def snapshot(fake_hub):
    return fake_hub.cache / "models--acme--tiny" / "snapshots" / COMMIT


def content_of(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def partials(fake_hub):
    return sorted(fake_hub.cache.rglob("*.incomplete"))


def interrupt_halfway(fake_hub):
    """Returns how many bytes of the weights were kept."""

    def progress(task, done, total):
        if task == f"Downloading {WEIGHTS}" and done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hub.fetch(MODEL, progress=progress)
    fake_hub.sent_bytes = 0
    fake_hub.downloads.clear()
    return partials(fake_hub)[0].stat().st_size


def fill_as_another_program(snapshot, files):
    snapshot.mkdir(parents=True)
    for name, data in files.items():
        (snapshot / name).write_bytes(data)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(COMMIT)


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_an_interrupted_download_goes_on_where_it_stopped(fake_hub, files, takes_ranges):
    kept = interrupt_halfway(fake_hub)
    fake_hub.takes_ranges = takes_ranges
    assert content_of(hub.fetch(MODEL)) == files
    assert kept > len(files[WEIGHTS]) // 2
    assert fake_hub.sent_bytes == len(files[WEIGHTS]) - (kept if takes_ranges else 0)
    assert partials(fake_hub) == []


@pytest.mark.parametrize("size", [1000, 10**7])
def test_a_partial_file_with_wrong_bytes_is_started_again(fake_hub, files, size):
    interrupt_halfway(fake_hub)
    partials(fake_hub)[0].write_bytes(bytes(size))
    assert content_of(hub.fetch(MODEL)) == files


def test_partial_files_that_nothing_can_resume_are_removed(fake_hub, files):
    interrupt_halfway(fake_hub)
    (ours,) = partials(fake_hub)
    ours.with_name(f"{hash_of(WEIGHTS, files[WEIGHTS])}.1234abcd.incomplete").write_text("from huggingface_hub")
    ours.with_name(f"{'e' * 64}.incomplete").write_text("from an older commit")
    hub.fetch(MODEL)
    assert partials(fake_hub) == []


@pytest.mark.parametrize("knows_the_file", [True, False])
def test_xet_resumes_too_and_http_takes_over_if_it_fails(fake_hub, files, tmp_path, knows_the_file):
    hf_xet = pytest.importorskip("hf_xet")
    interrupt_halfway(fake_hub)
    fake_hub.xet_store = f"local://{tmp_path}/store"
    with hf_xet.XetSession().new_upload_commit(endpoint=fake_hub.xet_store) as commit:
        upload = commit.start_upload_bytes(files[WEIGHTS])
    fake_hub.xet_hashes[WEIGHTS] = upload.result().xet_info.hash if knows_the_file else "d" * 64
    seen = []
    assert content_of(hub.fetch(MODEL, progress=lambda task, done, total: seen.append(done))) == files
    assert fake_hub.downloads == ([] if knows_the_file else [WEIGHTS])
    assert seen == sorted(seen) and seen[0] > 0 and seen[-1] == len(files[WEIGHTS])


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
def test_wrong_bytes_never_reach_the_snapshot(fake_hub, files, snapshot, name):
    fake_hub.garbled[name] = 4
    with pytest.raises(hub.ModelUnreachableError, match=f"{name} of {MODEL} arrived damaged"):
        hub.fetch(MODEL)
    assert not (snapshot / name).exists() and partials(fake_hub) == []
    assert content_of(hub.fetch(MODEL)) == files


def test_a_busy_hub_is_asked_again_and_blamed_if_it_stays_so(fake_hub, files):
    fake_hub.busy = {"GET tiny": [503] * 5}
    with pytest.raises(hub.ModelUnreachableError, match=r"busy or down.*HTTP 503"):
        hub.fetch(MODEL)
    fake_hub.busy = {"GET tiny": [429, 500], "HEAD config.json": [502], f"GET {WEIGHTS}": [503, 504]}
    assert content_of(hub.fetch(MODEL)) == files
    assert not any(fake_hub.busy.values())


@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[::-1]])
@pytest.mark.parametrize("is_linked", [True, False])
def test_pull_repairs_only_the_damaged_file(fake_hub, files, snapshot, name, damage, is_linked):
    if is_linked:
        hub.fetch(MODEL)
    else:
        fill_as_another_program(snapshot, files)
    (snapshot / name).write_bytes(damage(files[name]))
    fake_hub.downloads.clear()
    assert f"{name} of {MODEL} is damaged" in llama("pull", MODEL).err
    assert content_of(snapshot) == files and fake_hub.downloads == [name]


def test_pull_without_the_hub_still_finds_damage(fake_hub, files, snapshot, monkeypatch):
    hub.fetch(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "is on disk" in llama("pull", MODEL).err
    (snapshot / WEIGHTS).write_bytes(files[WEIGHTS][::-1])
    assert f"{WEIGHTS} of {MODEL} is damaged" in llama("pull", MODEL, code=1).err


def test_a_start_completes_another_programs_cache_and_asks_only_once(fake_hub, files, snapshot):
    files["tokenizer_config.json"] = b"{}"
    fill_as_another_program(snapshot, files)
    files["additional_chat_templates/tool_use.jinja"] = b"tools"
    fake_hub.busy = {"GET " + COMMIT: [503]}
    assert hub.fetch(MODEL) == snapshot and fake_hub.downloads == []

    for expected in (["additional_chat_templates/tool_use.jinja"], []):
        fetching._try_to_complete.cache_clear()  # as in a new process
        fake_hub.requests.clear()
        fake_hub.downloads.clear()
        assert content_of(hub.fetch(MODEL)) == files and fake_hub.downloads == expected
    assert fake_hub.requests == []


def test_an_adapter_comes_with_its_text_files(fake_hub):
    names = ("adapter_config.json", "adapter_model.safetensors", "tokenizer.json", "chat_template.jinja")
    fake_hub.models["acme/lora"] = dict.fromkeys((*names, "optimizer.pt"), b"{}")
    assert set(content_of(hub.fetch_adapter("acme/lora"))) == set(names)


@pytest.mark.parametrize("variable", ["HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"])
def test_a_whole_cache_is_found_without_importing_huggingface_hub(fake_hub, files, tmp_path, variable):
    inner = {"HF_HOME": "hub", "XDG_CACHE_HOME": "huggingface/hub"}.get(variable, "")
    snapshot = tmp_path / "other" / inner / "models--acme--tiny" / "snapshots" / COMMIT
    fill_as_another_program(snapshot, files)
    env = {name: value for name, value in fake_hub.env.items() if name != "HF_HOME"} | {variable: f"{tmp_path}/other"}
    program = f"import sys, llama_wizard.hub as h; print(h.fetch({MODEL!r}), 'huggingface_hub' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True) == f"{snapshot} False\n"


@contextmanager
def socks_proxy(port):
    """A SOCKS 5 proxy that leads only to this port on loopback. Yields its address and a list of its connections."""

    def relay(client):
        with client, socket.create_connection(("127.0.0.1", port)) as server:
            for reply in (b"\5\0", b"\5\0\0\1" + bytes(6)):  # no login is needed; connected
                client.recv(512)
                client.sendall(reply)
            while data := (ready := select.select([client, server], [], [])[0][0]).recv(2**16):
                (server if ready is client else client).sendall(data)

    def accept():
        while not is_done.is_set():
            if select.select([listener], [], [], 0.02)[0]:
                connections.append(listener.accept()[0])
                threading.Thread(target=relay, args=(connections[-1],), daemon=True).start()

    connections, is_done = [], threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=accept)).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}", connections
        finally:
            is_done.set()
            thread.join()


@pytest.mark.parametrize("scheme", ["socks5", "socks"])
def test_a_download_goes_through_a_socks_proxy(fake_hub, files, monkeypatch, scheme):
    with socks_proxy(fake_hub.server_port) as (address, connections):
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://{address}")
        assert content_of(hub.fetch(MODEL)) == files
    assert len(connections) == len(fake_hub.requests)


def test_an_unusable_proxy_is_named_and_its_password_is_not(fake_hub, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks4://me:hush@127.0.0.1:{fake_hub.server_port}")
    with pytest.raises(hub.ModelUnreachableError, match="ALL_PROXY") as refusal:
        hub.fetch(MODEL)
    assert "socks5://" in str(refusal.value) and "hush" not in str(refusal.value)
