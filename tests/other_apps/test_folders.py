"""Finding the models of Ollama and LM Studio."""

import json
import sqlite3
from contextlib import closing

import pytest

from llama_wizard import other_apps
from llama_wizard.errors import BadInputError
from llama_wizard.other_apps import lm_studio, ollama
from support.other_apps import write_ollama_model


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "ollama"


@pytest.fixture
def user(tmp_path, monkeypatch):
    """A home folder, on a machine with nothing set."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.delenv("LMSTUDIO_HOME")
    monkeypatch.setattr(ollama, "_SERVICE_FOLDER", tmp_path / "service")
    monkeypatch.setattr(ollama, "_UNIT_FOLDERS", (tmp_path / "systemd",))
    return tmp_path


def write(path, text="GGUF"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_ollamas_models_are_found_by_any_spelling_that_it_takes(root):
    names = ["hf.co/Owner/Repo-GGUF:Q4_K_M", "mario:latest", "qwen3:8b", "someone/tuned:v1"]
    manifests = [write_ollama_model(root, name, b"GGUF....") for name in names]
    write_ollama_model(root, "nomic-embed-text", b"GGUF", config={"model_family": "nomic-bert"})
    write(manifests[1].with_name(".DS_Store"))
    assert [(model.name, model.path, model.size) for model in other_apps.listed()] == [
        (f"ollama:{name}", manifest, 8) for name, manifest in zip(names, manifests, strict=True)
    ]
    for name, manifest in zip(names, manifests, strict=True):
        assert other_apps.find(name.upper()).path == other_apps.find(other_apps.name_of(manifest)).path == manifest
    for spelling in ("mario", "ollama:mario", "library/mario", "registry.ollama.ai/library/mario:latest"):
        assert other_apps.find(spelling).path == manifests[1]
    assert [other_apps.find(name) for name in ("qwen3", "tuned:v1", "../mario", "*", "", "a\0")] == [None] * 6
    with pytest.raises(BadInputError, match="Did you mean ollama:qwen3:8b"):
        other_apps.find("ollama:qwen3")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"weights": None, "config": {"remote_host": "https://ollama.com"}}, "runs in the cloud"),
        ({"weights": None, "tensor": b"x"}, "stored for MLX"),
        ({"adapter": b"GGUF?"}, "has an ADAPTER"),
        ({"weights": None}, "names no weights"),
        ({"params": "{"}, "its parameters can't be read"),
        ({"messages": [1]}, "its messages can't be read"),
    ],
)
def test_a_model_that_we_cant_run_is_not_listed_and_says_why_when_named(root, layers, message):
    write_ollama_model(root, "odd", **{"weights": b"GGUF"} | layers)
    assert other_apps.listed() == []
    with pytest.raises(BadInputError, match=f"Ollama's odd:latest .*{message}"):
        other_apps.find("odd")


def test_a_damaged_manifest_or_a_missing_blob_is_refused(root):
    manifest = write_ollama_model(root, "odd", b"GGUF", system="Be brief.")
    whole = manifest.read_text()
    for text in (whole[:50], "", "[1]", '{"layers": 3}', '{"layers": [3]}', whole.replace("sha256:", "../")):
        manifest.write_text(text)
        with pytest.raises(BadInputError, match="odd:latest is damaged"):
            other_apps.find("odd")
    manifest.write_text(whole)
    model = ollama.read_model(manifest)
    assert set(model.files) == {path for path in root.rglob("*") if path.is_file()}
    model.weights.unlink()
    with pytest.raises(BadInputError, match=f"{model.weights.name} is missing"):
        other_apps.find("odd")


def test_ollamas_folders_are_the_users_and_the_services_unless_one_is_chosen(user, monkeypatch):
    write(user / "systemd/ollama.service", "[Service]\nEnvironment=OLLAMA_MODELS=/replaced\n")
    write(user / "systemd/ollama.service.d/override.conf", f'Environment="A=1" "OLLAMA_MODELS={user}/big disk"\n')
    own, *_ = (write_ollama_model(user / place, "both", b"GGUF") for place in (".ollama/models", "service"))
    write_ollama_model(user / "big disk", "moved", b"GGUF")
    write_ollama_model(user / "service", "served", b"GGUF")
    assert [model.name for model in other_apps.listed()] == [f"ollama:{n}:latest" for n in ("both", "moved", "served")]
    assert other_apps.find("both").path == other_apps.listed()[0].path == own
    monkeypatch.setenv("OLLAMA_MODELS", f'"{user}/big disk"')
    assert [model.name for model in other_apps.listed()] == ["ollama:moved:latest"]


def test_the_desktop_apps_model_location_is_read_without_a_trace(user, monkeypatch):
    file = write(user / "Library/Application Support/Ollama/db.sqlite", "")
    with closing(sqlite3.connect(file)) as database:
        database.executescript(
            "PRAGMA journal_mode=WAL; CREATE TABLE settings (models TEXT); INSERT INTO settings VALUES ('/disk');"
        )
    monkeypatch.setattr("sys.platform", "darwin")
    assert str(ollama.folders()[0]) == "/disk" and list(file.parent.iterdir()) == [file]


def test_lm_studios_folder_follows_its_pointer_and_its_settings(user):
    assert lm_studio.folder() == user / ".lmstudio/models"
    write(user / ".cache/lm-studio/settings.json", "{")
    assert lm_studio.folder() == user / ".cache/lm-studio/models"
    write(user / ".lmstudio-home-pointer", f"{user}/pointed\n")
    assert lm_studio.folder() == user / "pointed/models"
    write(user / "pointed/settings.json", json.dumps({"downloadsFolder": str(user / "disk")}))
    assert lm_studio.folder() == user / "disk"


def test_lm_studios_models_are_found_by_file_repository_or_type(user):
    folder = user / ".lmstudio/models/Owner"
    small, large = (write(folder / f"Two-GGUF/Two-{kind}.gguf") for kind in ("Q4_K_M", "Q8_0"))
    first, _ = (write(folder / f"Big-GGUF/Q6_K/Big-Q6_K-0000{part}-of-00002.gguf") for part in (1, 2))
    for name in ("Big-GGUF/mmproj-F16.gguf", "Half/Half-00001-of-00002.gguf", "Half/Half.gguf.part"):
        write(folder / name)
    assert [(model.path, model.size) for model in other_apps.listed()] == [(first, 8), (small, 4), (large, 4)]
    for name in (other_apps.name_of(small), "lmstudio:two-q4_k_m", "hf.co/Owner/Two-GGUF:Q4_K_M"):
        assert other_apps.find(name).path == small
    assert other_apps.find("lmstudio:Owner/Big-GGUF").path == other_apps.find("Owner/Big-GGUF:q6_k").path == first
    assert [other_apps.find(f"Owner/Two-GGUF{tag}") for tag in ("", ":Q4_K", ":K_M")] == [None] * 3
    with pytest.raises(BadInputError, match=r"Choose lmstudio:Owner/Two-GGUF/Two-Q4_K_M\.gguf or "):
        other_apps.find("lmstudio:Owner/Two-GGUF")
    with pytest.raises(BadInputError, match="LM Studio has no model 'absent'"):
        other_apps.find("lmstudio:absent")
