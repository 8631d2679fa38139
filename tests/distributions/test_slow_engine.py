"""A container engine on a slow disk is waited for. Only a question to it has a short deadline."""

import json
import shutil

import pytest

from llama_wizard.distributions import store, tools
from llama_wizard.distributions.build import environments
from llama_wizard.distributions.build.builder import LOCK_FILE, lock_step
from llama_wizard.distributions.build.container_engines import Engine
from llama_wizard.distributions.build.containers import Image
from llama_wizard.distributions.run.servers import Server
from llama_wizard.errors import MachineError

SLEEP = shutil.which("sleep")


@pytest.fixture
def engine(stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(tools, "_PATIENCE_SECONDS", 0.01)
    versions = json.dumps(["3.11.7", "linux-x86_64", ["rich==14.0.0"]])
    return str(stand_in("docker", f"{SLEEP} 0.1; echo \"$1\" >> {tmp_path}/finished; echo '{versions}'"))


def test_an_image_and_its_volume_are_removed(engine, tmp_path):
    folder = store.folder_of("demo") / store.BUILDS / "0123456789ab"
    folder.mkdir(parents=True)
    Image.planned(Engine([engine], False), folder).record(folder)
    environments.remove_all("demo")
    assert (tmp_path / "finished").read_text().split() == ["rmi", "volume"] and not folder.exists()


def test_a_container_is_stopped_and_removed(engine, tmp_path):
    Server(1, "ended long ago", "127.0.0.1", 8321, {}, "container", [engine]).stop()
    assert (tmp_path / "finished").read_text().split() == ["stop", "rm"]


def test_a_new_image_lists_its_versions(engine, tmp_path):
    lock_step([engine, "run"], tmp_path).action()
    assert "rich==14.0.0" in (tmp_path / LOCK_FILE).read_text()


def test_an_engine_that_hangs_on_a_question_is_given_up(engine, stand_in):
    stand_in("docker", f"exec {SLEEP} 60")
    with pytest.raises(MachineError, match="It did not answer"):
        tools.working_engine(["docker"])
