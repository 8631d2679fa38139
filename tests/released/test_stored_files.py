"""Files that release 0.1.0 stored must always open whole.

Its program wrote `bundle.json` and all of `home/`. Only the folder and the boot id in server.json were replaced.
Never write these files again with a later release: add new ones beside them.
"""

import io
import json
import os
import platform
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from llama_wizard.distributions import proofs, store
from llama_wizard.distributions.build import environments
from llama_wizard.distributions.build.prefix import python_in
from llama_wizard.distributions.config import from_record
from llama_wizard.distributions.export.bundles import Bundle
from llama_wizard.distributions.run import servers
from llama_wizard.generation import Sampling
from llama_wizard.providers.registry import start_provider
from llama_wizard.providers.remote.config import RemoteConfig
from llama_wizard.wizard.chat import converse
from support.cli import lines, llama
from support.models import SMOL
from support.upstream import MODEL, Upstream

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def _released_home(home):
    shutil.copytree(HERE / "home", home)


def holds(found, stored):
    """Later releases may add keys, but every stored value must come back."""
    if isinstance(stored, dict):
        return all(key in found and holds(found[key], value) for key, value in stored.items())
    return found == stored


@pytest.mark.parametrize("name", ["local", "replicas", "nodes", "built"])
def test_a_distribution_keeps_every_value(name):
    assert holds(llama("show", name, "--json").json(), yaml.safe_load(store.path_of(name).read_text()))


def test_a_saved_chat_goes_on(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(lines("/load trip", "And Italy?")))
    with Upstream() as upstream:
        converse(start_provider(RemoteConfig(model=MODEL, base_url=upstream.url)), Sampling(), None)
    [body] = upstream.bodies
    assert (body["temperature"], body["stop"]) == (0.5, ["END"])
    assert [message["content"] for message in body["messages"]] == [
        "Answer in one word.",
        "Capital of France?",
        "Paris",
        "Et en français, s\u2019il vous plaît ?",
        "Paris",
        "And Italy?",
    ]


def test_an_unfinished_set_up_resumes_at_its_next_question():
    llama("setup", "half", "--resume", "--yes", "--no-download", stdin=lines("5", "512", "2"))
    expected = {"model": SMOL, "quantization": {"type": "int8", "group_size": 64}, "torch_seed": 5, "max_seq_len": 512}
    assert holds(llama("show", "half", "--json").json()["provider"], expected)


def test_an_environments_records_are_read():
    python = python_in(store.folder_of("built") / "builds" / "08b9994cf13b")
    python.parent.mkdir(parents=True)
    python.touch()
    build = environments.current("built")
    assert (build.type, build.provider, build.product_version) == ("venv", "remote", "0.1.0")
    assert build.pins()["anyio"] == "4.16.0"
    assert "`llama install built` builds it" in (warning := llama("show", "built").err) and "not built" not in warning
    assert proofs.has_worked(store.load("built"), build.product)


def test_a_server_that_it_started_is_found():
    path = store.folder_of("built") / "server.json"
    record = json.loads(path.read_text())
    record["folder"] = str(path.parent.resolve())
    record["server"] |= {"pid": os.getpid(), "birth": servers.birth_of(os.getpid())}
    path.write_text(json.dumps(record))
    server = servers.find("built")
    assert (server.url, server.device, server.api_key()) == ("http://127.0.0.1:40897", "remote", None)
    assert from_record(server.settings) == store.load("built")


def test_a_bundles_manifest_is_read(tmp_path):
    manifest = json.loads((HERE / "bundle.json").read_text())
    if manifest["platform"] != f"{sys.platform}-{platform.machine().lower()}":
        pytest.skip("The bundle holds wheels for another platform.")
    with tarfile.open(tmp_path / "bundle.tar", "w") as archive:
        archive.add(HERE / "bundle.json", "bundle.json")
    found = Bundle(tmp_path / "bundle.tar").distribution({}).model_dump(mode="json")
    assert holds(found["provider"], yaml.safe_load(manifest["distribution"])["provider"])
    assert (found["name"], found["environment"]["type"]) == ("built", "venv")
