"""A bundle's archive. Installing one for real is in test_real_environments.py."""

import io
import json
import shutil
import tarfile

import pytest
from huggingface_hub import constants

from llama_wizard import hub
from llama_wizard.distributions import store
from llama_wizard.distributions.build import environments
from llama_wizard.distributions.build.recipe import name_of
from llama_wizard.distributions.export import bundles
from llama_wizard.distributions.file.answers import from_answers
from llama_wizard.errors import BadInputError
from support.cli import llama

COMMIT = "a" * 40


def write(folder, version="1.17.0", **answers):
    wheels = folder / "wheels"
    wheels.mkdir()
    (wheels / "requirements.lock").write_text(f"six=={version}\n")
    (wheels / f"six-{version}-py3-none-any.whl").write_text("a wheel")
    distribution = from_answers({"name": "demo", "environment": {"type": "venv", "torch": "cpu"}, **answers})
    bundles.write_bundle(folder / "demo.tar", distribution, wheels, hub.ignore_progress)
    return folder / "demo.tar"


def rewrite(path, change):
    with tarfile.open(path) as archive:
        contents = {member.name: archive.extractfile(member).read() for member in archive}
    manifest = json.loads(contents["bundle.json"])
    change(contents, manifest)
    with tarfile.open(path, "w") as archive:
        for name, content in {**contents, "bundle.json": json.dumps(manifest).encode()}.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def cache_with(folder, monkeypatch, commit):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder))
    repository = folder / "models--acme--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots").mkdir()
    return repository


def test_a_folder_travels_and_its_wheels_are_all_that_a_build_uses(tmp_path, tiny_llama, home):
    bundle = write(tmp_path, model=tiny_llama.as_posix())
    assert "--no-index" in llama("install", bundle, "--dry-run").out and not home.exists()
    llama("install", bundle, "--no-download")
    assert store.load("demo").provider.model.startswith(str(home))
    assert "--no-index" in llama("install", "demo", "--dry-run").out
    assert "The model generates" in llama("install", bundle, "--environment", "current").err
    assert "only wheels" in llama("install", bundle, "--environment", "conda", code=2).err


def test_an_older_bundle_is_not_asked_for_a_package_that_we_have_required_since(tmp_path, tiny_llama):
    llama("install", write(tmp_path, model=tiny_llama.as_posix()), "--no-download")
    distribution = store.load("demo")
    (environments.wheelhouse_for(distribution) / "requirements.lock").write_text("rich==15.0.0\ntorch==2.13.0+cpu\n")
    _, copying, *_ = environments.builder_for(distribution).steps(tmp_path / "build")
    copying.action()
    assert list(map(name_of, (tmp_path / "build" / "requirements.txt").read_text().split())) == ["rich", "torch"]


def test_a_bundle_with_other_versions_calls_for_a_new_build(tmp_path, tiny_llama):
    fingerprints = set()
    for version in ("1.16.0", "1.17.0", "1.17.0"):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        llama("install", write(folder, version, model=tiny_llama.as_posix()), "--no-download")
        fingerprints.add(environments.planned(store.load("demo")).fingerprint)
    assert len(fingerprints) == 2 and len(list(store.folder_of("demo").rglob("*.whl"))) == 1


def test_a_hub_model_keeps_its_name_and_leaves_another_commit_alone(tmp_path, tiny_llama, monkeypatch):
    (cache_with(tmp_path / "source", monkeypatch, COMMIT) / "snapshots" / COMMIT).symlink_to(tiny_llama)
    bundle = write(tmp_path, model="acme/tiny")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    llama("install", bundle, "--no-download")
    assert hub.find_on_disk("acme/tiny").name == COMMIT and store.load("demo").provider.revision is None

    other = cache_with(tmp_path / "other", monkeypatch, "b" * 40)
    (other / "snapshots" / ("b" * 40)).mkdir()
    llama("install", bundle, "--no-download")
    assert store.load("demo").provider.revision == COMMIT and (other / "refs" / "main").read_text() == "b" * 40


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        (lambda files, _: files.update({"requirements.lock": b"six==1.17.1\n"}), 2, "does not match its checksum"),
        (lambda files, _: files.pop("models/model/config.json"), 2, "config.json is missing"),
        (lambda files, _: files.update({"../outside": b""}), 2, "not as bundle.json lists it"),
        (lambda _, manifest: manifest["files"].update({"../outside": {"size": 0, "sha256": ""}}), 2, "not valid"),
        (lambda _, manifest: manifest["models"]["model"].update(name="/outside"), 2, "not valid"),
        (lambda _, manifest: manifest.update(version=2), 2, "newer llama-wizard"),
        (lambda _, manifest: manifest.update(platform="plan9-mips"), 3, "wheels for plan9-mips"),
        (None, 2, "is damaged"),
    ],
)
def test_a_damaged_bundle_leaves_nothing(tmp_path, tiny_llama, home, change, code, message):
    bundle = write(tmp_path, model=tiny_llama.as_posix())
    if change:
        rewrite(bundle, change)
    else:
        bundle.write_bytes(bundle.read_bytes()[:100_000])
    assert message in llama("install", bundle, code=code).err
    assert [path for path in home.rglob("*") if path.is_file() and path.parent.name != "locks"] == []


def test_a_file_that_a_bundle_cannot_hold_is_named(tmp_path, tiny_llama):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "config.json:Zone.Identifier").touch()  # as Windows leaves in WSL
    with pytest.raises(BadInputError, match=r"can't hold .*Zone\.Identifier"):
        write(tmp_path, model=model.as_posix())
